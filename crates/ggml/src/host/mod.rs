//! The ggml that has loaded us: its functions, and the checks that its structs are the ones we know.

pub mod abi;
mod tensor;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_NOW};

use self::abi::{BufferMethods, InitParams, Object, RawTensor, TypeTraits};
pub use self::tensor::{Tensor, Type};

/// The versions of ggml's back-end API that have been tested.
const API_VERSIONS: [c_int; 2] = [2, 3];

/// A function that the program has already loaded, for all to see or privately from one of these libraries.
///
/// # Safety
/// `F` must be the type of a pointer to it.
pub unsafe fn loaded_function<F: Copy>(libraries: &[&str], name: &str) -> Option<F> {
    // SAFETY: a library that is already loaded runs no initialisers, and stays loaded when its handle is dropped.
    let private =
        libraries.iter().filter_map(|file| unsafe { Library::open(Some(file), RTLD_NOW | libc::RTLD_NOLOAD) }.ok());
    // SAFETY: the caller vouches for the type.
    [Library::this()]
        .into_iter()
        .chain(private)
        .find_map(|library| unsafe { Some(*library.get(name.as_bytes()).ok()?) })
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// ggml's functions, each without its `ggml_`.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find() -> Result<Self, String> {
                let libraries = ["libggml.so.1", "libggml.so.0", "libggml.so"];
                let missing = |name| format!("the program has no `{name}`; it needs ggml as a shared library, from 2026 on");
                Ok(Self {$($name: {
                    let name = concat!("ggml_", stringify!($name));
                    // SAFETY: the list below follows ggml's headers.
                    unsafe { loaded_function(&libraries, name) }.ok_or_else(|| missing(name))?
                },)*})
            }
        }
    };
}

functions! {
    fn version() -> *const c_char;
    fn init(InitParams) -> Object;
    fn free(Object);
    fn tensor_overhead() -> usize;
    fn new_tensor_2d(Object, u32, i64, i64) -> *const RawTensor;
    fn scale_inplace(Object, *const RawTensor, f32) -> *const RawTensor;
    fn new_graph(Object) -> Object;
    fn build_forward_expand(Object, *const RawTensor);
    fn graph_n_nodes(Object) -> c_int;
    fn graph_nodes(Object) -> *mut *const RawTensor;
    fn get_name(*const RawTensor) -> *const c_char;
    fn op_name(u32) -> *const c_char;
    fn op_desc(*const RawTensor) -> *const c_char;
    fn get_type_traits(u32) -> *const TypeTraits;
    fn backend_get_device(Object) -> Object;
    fn backend_buft_get_device(Object) -> Object;
    // It takes its methods by value, so `Ggml::new_buffer` gives it its type.
    fn backend_buffer_init();
    fn backend_buffer_get_type(Object) -> Object;
    fn backend_buffer_get_size(Object) -> usize;
    fn backend_buffer_get_usage(Object) -> c_int;
    fn backend_dev_by_type(c_int) -> Object;
    fn backend_dev_backend_reg(Object) -> Object;
    fn backend_dev_memory(Object, *mut usize, *mut usize);
}

/// A release of ggml whose structs have passed the checks.
pub struct Ggml {
    pub call: Functions,
    pub api_version: c_int,
    /// The methods of a buffer type: 6, or 8 since it allocates lists of tensors.
    pub buffer_type_methods: usize,
    /// The methods of a buffer: 11, or 14 since it copies lists of tensors.
    buffer_methods: usize,
}

/// The program's ggml, or why it cannot be used.
pub fn find() -> Result<&'static Ggml, &'static String> {
    static FOUND: LazyLock<Result<Ggml, String>> = LazyLock::new(Ggml::new);
    FOUND.as_ref()
}

pub fn ggml() -> &'static Ggml {
    find().expect("ggml calls a back end only if it has accepted to be loaded")
}

impl Ggml {
    fn new() -> Result<Self, String> {
        let call = Functions::find()?;
        // SAFETY: it returns a literal.
        let version = unsafe { CStr::from_ptr((call.version)()) }.to_string_lossy();
        let unknown = |what: &str| format!("ggml {version} has {what} that this release does not know");

        // SAFETY: a registry starts with its API version, in every release.
        let api_version = unsafe {
            let cpu = (call.backend_dev_by_type)(abi::DEVICE_CPU);
            if cpu.is_null() {
                return Err("ggml has no CPU back end to leave other operators to".into());
            }
            (call.backend_dev_backend_reg)(cpu).cast::<c_int>().read()
        };
        if !API_VERSIONS.contains(&api_version) {
            return Err(unknown(&format!("a back-end API, version {api_version},")));
        }

        // Methods come and go without a new API version. Each object's are followed by a pointer that has a getter, so
        // that getter counts them when it is given numbered words.
        let words: [usize; 128] = std::array::from_fn(|index| index);
        let getters = [
            call.backend_buft_get_device,
            call.backend_buffer_get_type,
            call.backend_get_device,
            call.backend_dev_backend_reg,
        ];
        // SAFETY: each only reads one field, and no object is as long as the words.
        let places = getters.map(|get| unsafe { get(words.as_ptr().cast()) }.addr());
        let [buffer_type_methods @ (6 | 8), buffer_methods @ (11 | 14), 17, 15] = places else {
            return Err(unknown("back-end methods"));
        };
        if !call.has_known_tensors() {
            return Err(unknown("a layout of tensors"));
        }
        Ok(Self { call, api_version, buffer_type_methods, buffer_methods })
    }

    /// A buffer that ggml owns. Those of its methods that we lack are optional.
    ///
    /// # Safety
    /// The methods must suit the type and the context, for as long as the buffer lives.
    pub unsafe fn new_buffer(
        &self,
        buffer_type: Object,
        methods: BufferMethods,
        context: Object,
        size: usize,
    ) -> Object {
        #[repr(C)]
        struct Padded<const N: usize>(BufferMethods, [usize; N]);
        type Init<Methods> = unsafe extern "C" fn(Object, Methods, Object, usize) -> Object;
        let init = self.call.backend_buffer_init as *const c_void;
        // SAFETY: that is its signature, with as many methods as were counted.
        unsafe {
            match self.buffer_methods {
                11 => {
                    std::mem::transmute::<*const c_void, Init<BufferMethods>>(init)(buffer_type, methods, context, size)
                }
                _ => std::mem::transmute::<*const c_void, Init<Padded<3>>>(init)(
                    buffer_type,
                    Padded(methods, [0; 3]),
                    context,
                    size,
                ),
            }
        }
    }

    /// The context of one of [our buffers](Self::new_buffer). It follows the methods and the type.
    ///
    /// # Safety
    /// The buffer must be alive.
    pub unsafe fn context_of(&self, buffer: Object) -> Object {
        // SAFETY: the methods were counted.
        unsafe { buffer.cast::<Object>().add(self.buffer_methods + 1).read() }
    }
}

impl Functions {
    /// Has ggml make a small graph, and looks for each field where we expect it.
    fn has_known_tensors(&self) -> bool {
        /// What a context keeps before each tensor.
        const OBJECT_HEADER: usize = 32;
        // SAFETY: the calls are ones that ggml allows. Tensors are read only if they have the size of ours, and the
        // fields before it have been found by the time that the operator is looked up.
        unsafe {
            if (self.tensor_overhead)() != OBJECT_HEADER + size_of::<RawTensor>() {
                return false;
            }
            let context = (self.init)(InitParams { bytes: 1 << 20, memory: ptr::null(), allocates_nothing: true });
            let matrix = (self.new_tensor_2d)(context, Type::F32.0, 6, 5);
            let node = &*(self.scale_inplace)(context, matrix, 3.0);
            (self.build_forward_expand)((self.new_graph)(context), node);
            let blocks = &*(self.get_type_traits)(Type::Q4_0.0);
            let is_known = (node.dims, node.strides) == ([6, 5, 1, 1], [4, 24, 120, 120])
                && (node.params[0], node.flags) == (3f32.to_bits(), abi::FLAG_COMPUTE)
                && (node.sources[0], node.view_source) == (matrix, matrix)
                && (self.get_name)(node) == node.name.as_ptr()
                && CStr::from_ptr((self.op_name)(node.op)) == c"SCALE"
                && (blocks.block_len, blocks.block_bytes, blocks.is_quantized) == (32, 18, 1);
            (self.free)(context);
            is_known
        }
    }
}
