//! Convolution and pooling. With `WINOGRAD` in the environment, filters are packed by [`Filters::winograd`].

use millstone::{Channels, Element, Filters, Pool, Pooling, Product, Quantization, Step, TensorMut, TensorRef, Window};

use super::abi::{Job, Operator, Tensor};

pub(super) fn prepare(operator: &'static Operator, pool: Option<&'static Pool>) -> Option<Job> {
    let layout = if operator.variant() == "nhwc" { Channels::Last } else { Channels::First };
    let [size, strides, dilations, padding] =
        ["kernel", "stride", "dilation", "pad"].map(|name| [operator.setting(name) as usize; 2]);
    let window = Window::new(layout).strides(&strides).dilations(&dilations).padding(&padding, &padding);
    let new_pooling = match operator.name() {
        "conv" if operator.inputs[0].data_type() == "u8" => return Some(integers(operator, window, pool)),
        "conv" => return Some(floats(operator, window, pool)),
        "max-pool" => Pooling::max,
        "average-pool" => Pooling::average,
        _ => return None,
    };
    Some(Box::new(move || {
        let pooling = new_pooling(&size, window);
        let pooling = if let Some(pool) = pool { pooling.executor(pool) } else { pooling };
        pooling.run::<f32>(view(&operator.inputs[0]), view_mut(&operator.output)).unwrap();
    }))
}

fn view<T: Element>(tensor: &Tensor) -> TensorRef<'_, T> {
    TensorRef::new(tensor.elements(), tensor.dims()).unwrap()
}

fn view_mut<T: Element>(tensor: &Tensor) -> TensorMut<'_, T> {
    TensorMut::new(tensor.elements_mut(), tensor.dims()).unwrap()
}

fn product<'a>(pool: Option<&'a Pool>) -> Product<'a> {
    pool.map_or_else(Product::new, |pool| Product::new().executor(pool))
}

fn floats(operator: &'static Operator, window: Window, pool: Option<&'static Pool>) -> Job {
    let [x, weights, bias] = &operator.inputs;
    let pack = if std::env::var_os("WINOGRAD").is_some() { Filters::winograd } else { Filters::new };
    let filters = pack(view(weights), operator.setting("groups") as usize, window).unwrap();
    let mut steps = vec![Step::Add(filters.layout().per_channel(bias.elements()))];
    steps.extend(operator.flag("relu").then_some(Step::Relu));
    steps.extend(operator.flag("relu6").then_some(Step::Clamp { min: 0.0, max: 6.0 }));
    Box::new(move || {
        product(pool).epilogue(&steps).convolve::<f32, f32>(view(x), &filters, view_mut(&operator.output)).unwrap();
    })
}

/// As `QLinearConv`, whose bias counts in steps of the sums.
fn integers(operator: &'static Operator, window: Window, pool: Option<&'static Pool>) -> Job {
    let [x, weights, bias] = &operator.inputs;
    let [x_scale, w_scale, y_scale] = ["x_scale", "w_scale", "y_scale"].map(|name| operator.setting(name) as f32);
    let bias: Vec<_> = bias.elements::<f32>().iter().map(|bias| (bias / (x_scale * w_scale)).round() as i32).collect();
    let quantization = Quantization { scales: &[w_scale], zero_points: &[0] };
    let filters =
        Filters::from_integers(view::<i8>(weights), quantization, operator.setting("groups") as usize, window);
    let filters = filters.and_then(|filters| filters.with_integer_bias(&bias)).unwrap();
    Box::new(move || {
        product(pool)
            .input_quantization(Quantization { scales: &[x_scale], zero_points: &[0] })
            .output_quantization(y_scale, 0)
            .convolve::<u8, u8>(view(x), &filters, view_mut(&operator.output))
            .unwrap();
    })
}
