//! Convolution and pooling in a process that counts its allocations.

use millstone::{Channels, Filters, Pooling, Product, Quantization, Step, TensorMut, TensorRef, Window};

use super::{allocations_in, engine, started_pool};

pub fn warmed_up_layers_do_not_allocate() {
    const SIDE: usize = 40;
    let (engine, pool, dims) = (engine(), started_pool(), [1, SIDE, SIDE, SIDE]);
    let (floats, bytes) = (vec![1.0f32; SIDE.pow(3)], vec![1u8; SIDE.pow(3)]);
    let (x, mut y) = (TensorRef::new(&floats, &dims).unwrap(), floats.clone());
    for layout in [Channels::First, Channels::Last] {
        let window = Window::new(layout).padding(&[1, 1], &[1, 1]);
        let depthwise = Filters::new(TensorRef::new(&floats, &[SIDE, 1, 3, 3]).unwrap(), SIDE, window).unwrap();
        let weights = TensorRef::new(&bytes, &[SIDE, SIDE, 3, 3]).unwrap();
        let dense = Filters::from_integers(weights, Quantization::NONE, 1, window).unwrap();
        let steps = [Step::Add(layout.per_channel(&floats[..SIDE])), Step::Relu];
        let mut run = || {
            let product = || Product::new().engine(&engine).executor(&pool).epilogue(&steps);
            let pooling = Pooling::max(&[3, 3], window).engine(&engine).executor(&pool);
            pooling.run(x, TensorMut::new(&mut y, &dims).unwrap()).unwrap();
            product().convolve(x, &depthwise, TensorMut::new(&mut y, &dims).unwrap()).unwrap();
            let x = TensorRef::new(&bytes, &dims).unwrap();
            product().convolve(x, &dense, TensorMut::new(&mut y, &dims).unwrap()).unwrap();
        };
        run();
        assert_eq!(allocations_in(run), 0);
        assert_eq!(y[0], (4 * SIDE + 1) as f32);
    }
}
