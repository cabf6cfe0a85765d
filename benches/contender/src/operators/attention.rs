//! Attention.

use millstone::{Attention, Element, Pool, TensorMut, TensorRef, bf16, f16};

use super::abi::{Job, Operator};

pub fn prepare(operator: &'static Operator, pool: Option<&'static Pool>) -> Option<Job> {
    (operator.name() == "attention").then(|| match operator.inputs[1].data_type() {
        "f16" => job::<f16>(operator, pool),
        "bf16" => job::<bf16>(operator, pool),
        _ => job::<f32>(operator, pool),
    })
}

fn job<Cache: Element>(operator: &'static Operator, pool: Option<&'static Pool>) -> Job {
    let (causal, Operator { inputs: [queries, keys, values], output, .. }) = (operator.flag("causal"), operator);
    Box::new(move || {
        let attention = if causal { Attention::new().causal() } else { Attention::new() };
        let attention = if let Some(pool) = pool { attention.executor(pool) } else { attention };
        let [keys, values] =
            [keys, values].map(|cache| TensorRef::<Cache>::new(cache.elements(), cache.dims()).unwrap());
        let queries = TensorRef::<f32>::new(queries.elements(), queries.dims()).unwrap();
        attention
            .run(queries, keys, values, TensorMut::<f32>::new(output.elements_mut(), output.dims()).unwrap())
            .unwrap();
    })
}
