//! Buffer types, and their buffers.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use memmap2::{MmapMut, MmapRaw};
use millstone::Result;

use crate::host::abi::{self, BufferMethods, Object, RawTensor};
use crate::host::{Tensor, ggml};
use crate::weights::{self, Weights};
use crate::{backend, device, guarded};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Activations, the KV cache and small weights. ggml's CPU back end may use them where they lie, so a node that we
    /// leave to it needs no copies.
    Plain,
    /// The weights of products. Only we can read them.
    Packing,
    /// Plain too. llama.cpp gives it to the CPU back end, so we can read that one's results and the graph's inputs.
    Host,
}

/// ggml's struct, which has up to eight methods, a device and a context. Then comes our own field.
#[repr(C)]
struct BufferType {
    words: [usize; 10],
    kind: Kind,
}

static TYPES: LazyLock<[BufferType; 3]> =
    LazyLock::new(|| [Kind::Plain, Kind::Packing, Kind::Host].map(BufferType::new));

impl Kind {
    pub fn buffer_type(self) -> Object {
        ptr::from_ref(&TYPES[self as usize]).cast()
    }

    pub fn of_type(buffer_type: Object) -> Option<Self> {
        TYPES.iter().find(|&own| ptr::eq(own, buffer_type.cast())).map(|own| own.kind)
    }

    /// The kind of a tensor's buffer, if it has one of ours.
    pub fn of(tensor: Tensor<'_>) -> Option<Self> {
        Self::of_type(tensor.placement()?.buffer_type)
    }

    fn name(self) -> &'static CStr {
        match self {
            Self::Plain => c"MILLSTONE",
            Self::Packing => c"MILLSTONE_PACKED",
            Self::Host => c"MILLSTONE_HOST",
        }
    }
}

impl BufferType {
    fn new(kind: Kind) -> Self {
        let [name, allocate, alignment, tensor_bytes, is_host, device] = [
            Self::name as Object,
            Self::allocate as _,
            Self::alignment as _,
            Self::tensor_bytes as _,
            Self::is_host as _,
            ptr::from_ref(&device::LAYERS).cast(),
        ]
        .map(Object::expose_provenance);
        let words = match ggml().buffer_type_methods {
            6 => [name, allocate, alignment, 0, tensor_bytes, is_host, device, 0, 0, 0],
            _ => [name, allocate, 0, alignment, 0, tensor_bytes, 0, is_host, device, 0],
        };
        Self { words, kind }
    }

    extern "C" fn name(&self) -> *const c_char {
        self.kind.name().as_ptr()
    }

    extern "C" fn alignment(&self) -> usize {
        64
    }

    extern "C" fn is_host(&self) -> bool {
        self.kind != Kind::Packing
    }

    /// # Safety
    /// The tensor must be ggml's.
    unsafe extern "C" fn tensor_bytes(&self, tensor: &RawTensor) -> usize {
        // SAFETY: nothing here touches its data.
        let tensor = unsafe { Tensor::new(tensor) };
        let packed = guarded(None, || (self.kind == Kind::Packing).then(|| weights::packed_len(tensor))?);
        tensor.view().span().len().max(packed.unwrap_or(0))
    }

    /// Null is ggml's word for a failed allocation.
    extern "C" fn allocate(&self, bytes: usize) -> Object {
        guarded(ptr::null(), || {
            let Ok(memory) = map(bytes) else { return ptr::null() };
            let buffer = Box::new(Buffer { kind: self.kind, memory: Arc::new(memory), weights: Mutex::default() });
            let methods = BufferMethods {
                free,
                base,
                init_tensor,
                fill_tensor,
                set_tensor,
                get_tensor,
                other_copies: [0; _],
                clear,
                reset: 0,
            };
            // SAFETY: the methods take a context of this type, and `free` drops it.
            unsafe { ggml().new_buffer(ptr::from_ref(self).cast(), methods, Box::into_raw(buffer).cast(), bytes) }
        })
    }
}

/// Zeros that take no memory until they are touched, and then in huge pages if the system allows.
fn map(bytes: usize) -> std::io::Result<MmapRaw> {
    const HUGE_PAGE: usize = 2 << 20;
    // Linux aligns a map to huge pages only if it is made of whole ones.
    let padded = bytes.checked_next_multiple_of(HUGE_PAGE).filter(|_| bytes > HUGE_PAGE);
    let memory = MmapMut::map_anon(padded.unwrap_or(bytes))?;
    #[cfg(target_os = "linux")]
    memory.advise_range(memmap2::Advice::HugePage, 0, bytes / HUGE_PAGE * HUGE_PAGE).ok();
    Ok(memory.into())
}

struct Buffer {
    kind: Kind,
    memory: Arc<MmapRaw>,
    /// Each is also its tensor's `extra`.
    weights: Mutex<Vec<Arc<Weights>>>,
}

/// # Safety
/// This and the methods below need a live buffer of ours, and tensors and ranges that ggml has checked to lie in it.
unsafe fn own<'a>(buffer: Object) -> &'a Buffer {
    // SAFETY: `allocate` made its context.
    unsafe { &*ggml().context_of(buffer).cast() }
}

/// The status of a copy that has failed. Copies cannot return one, so every later graph does.
static FAILURE: AtomicI32 = AtomicI32::new(abi::STATUS_SUCCESS);

pub fn failure() -> Option<c_int> {
    Some(FAILURE.load(Ordering::Relaxed)).filter(|&status| status != abi::STATUS_SUCCESS)
}

fn copying(tensor: Tensor<'_>, copy: impl FnOnce() -> Result<()>) {
    let failure = guarded(Some(abi::STATUS_FAILED), || copy().err().map(|error| backend::report(tensor, &error)));
    failure.inspect(|&status| FAILURE.store(status, Ordering::Relaxed));
}

unsafe extern "C" fn free(buffer: Object) {
    // SAFETY: ggml frees it once, and uses it no more.
    guarded((), || drop(unsafe { Box::from_raw(ggml().context_of(buffer).cast::<Buffer>().cast_mut()) }));
}

unsafe extern "C" fn base(buffer: Object) -> *mut u8 {
    // SAFETY: see `own`.
    unsafe { own(buffer) }.memory.as_mut_ptr()
}

unsafe extern "C" fn init_tensor(buffer: Object, raw: *mut RawTensor) -> c_int {
    guarded(abi::STATUS_FAILED, || {
        // SAFETY: see `own`.
        let (buffer, tensor) = unsafe { (own(buffer), Tensor::new(&*raw)) };
        let is_lasting =
            tensor.root() == tensor && tensor.placement().is_some_and(|own| own.usage != abi::USAGE_COMPUTE);
        if let Some(weights) =
            (buffer.kind == Kind::Packing && is_lasting).then(|| Weights::new(tensor, &buffer.memory)).flatten()
        {
            let weights = Arc::new(weights);
            // SAFETY: that field is the buffer's to set.
            unsafe { (*raw).extra = Arc::as_ptr(&weights).cast() };
            buffer.weights.lock().expect("nothing panics under it").push(weights);
        }
        abi::STATUS_SUCCESS
    })
}

/// The weights that a tensor is, or is a view of.
pub fn weights_of(tensor: Tensor<'_>) -> Option<&Weights> {
    let extra = tensor.root().extra();
    // SAFETY: in a buffer of this kind only `init_tensor` sets it, and the buffer keeps them.
    (!extra.is_null() && Kind::of(tensor) == Some(Kind::Packing)).then(|| unsafe { &*extra.cast() })
}

unsafe extern "C" fn fill_tensor(_: Object, raw: &RawTensor, byte: u8, offset: usize, len: usize) {
    // SAFETY: see `own`.
    let tensor = unsafe { Tensor::new(raw) };
    copying(tensor, || {
        weights_of(tensor).map_or(Ok(()), Weights::reopen)?;
        // SAFETY: see `own`. No packed weights lie there now.
        unsafe { raw.data.add(offset).write_bytes(byte, len) };
        Ok(())
    });
}

unsafe extern "C" fn set_tensor(_: Object, raw: &RawTensor, from: *const u8, offset: usize, len: usize) {
    // SAFETY: see `own`.
    let tensor = unsafe { Tensor::new(raw) };
    copying(tensor, || {
        if let Some(weights) = weights_of(tensor) {
            // SAFETY: the host lends these bytes, and has no pointer into a buffer of packed weights.
            if weights.pack_if_whole(unsafe { std::slice::from_raw_parts(from, len) })? {
                return Ok(());
            }
            weights.reopen()?;
        }
        // SAFETY: as in `fill_tensor`.
        unsafe { from.copy_to(raw.data.add(offset), len) };
        Ok(())
    });
}

unsafe extern "C" fn get_tensor(_: Object, raw: &RawTensor, to: *mut u8, offset: usize, len: usize) {
    // SAFETY: see `own`.
    let (tensor, from) = unsafe { (Tensor::new(raw), raw.data.add(offset)) };
    copying(tensor, || match weights_of(tensor) {
        // SAFETY: the host lends these bytes, which are initialised first.
        Some(weights) => weights.read(from.addr(), unsafe {
            to.write_bytes(0, len);
            std::slice::from_raw_parts_mut(to, len)
        }),
        None => {
            // SAFETY: as in `fill_tensor`.
            unsafe { from.copy_to(to, len) };
            Ok(())
        }
    });
}

unsafe extern "C" fn clear(buffer: Object, byte: u8) {
    guarded((), || {
        // SAFETY: see `own`.
        let (own, bytes) = unsafe { (own(buffer), (ggml().call.backend_buffer_get_size)(buffer)) };
        own.weights.lock().expect("nothing panics under it").iter().for_each(|weights| weights.forget());
        // SAFETY: the map has at least as many bytes, and no packed weights lie there now.
        unsafe { own.memory.as_mut_ptr().write_bytes(byte, bytes) };
    });
}
