//! A CPU's plans for a fixed list of calls.

use itertools::Itertools;
use millstone::dispatch::{Dispatcher, PlanSummary};
use serde::{Deserialize, Serialize};

use crate::explain::Call;

/// In the words that follow `millstone explain`, so that any line of an audit can be asked about. Each algorithm wins
/// one of them on some CPU.
const CALLS: &[&str] = &[
    "--layout columns -m 16 -k 16 -n 16",
    "--weights f16 -m 64 -k 64 -n 1",
    "-m 4096 -k 4096 -n 512 --threads 8",
    "--weights q4_k --precision fast -m 4096 -k 4096 -n 16 --threads 8",
    "conv --input 1x3x224x224 --filters 64 --kernel 7 --stride 2 --padding 3",
    "conv --input 1x28x28x128 --layout nhwc --padding 1",
    "conv --input 1x28x28x128 --layout nhwc --padding 1 --winograd",
    "conv --input 1x28x28x128 --layout nhwc --padding 1 --type u8",
    "conv --input 1x14x14x96 --layout nhwc --filters 576 --kernel 1",
    "conv --input 1x64x56x56 --kernel 1",
    "conv --input 1x16x56x56 --padding 1",
    "conv --input 1x64x1024 --kernel 1 --stride 2 --transposed",
    "conv --input 1x384x4000 --filters 1 --kernel 16 --stride 8 --transposed",
    "conv --input 1x28x28x192 --layout nhwc --padding 1 --depthwise",
    "conv --input 1x192x28x28 --padding 1 --depthwise",
    "pool --input 1x112x112x64 --layout nhwc --kernel 3 --stride 2 --padding 1",
    "pool --input 1x2048x7x7 --average --global",
    "attention --heads 32 --kv-heads 8 --queries 512 --head-size 128 --cache f16 --causal",
    "attention --heads 32 --kv-heads 8 --keys 512 --head-size 128 --cache f16",
    "attention --heads 16 --kv-heads 1 --keys 4096 --head-size 576 --value-size 512 --cache f16 --threads 16",
    "attention --heads 32 --kv-heads 8 --keys 512 --head-size 128 --cache q8_0 --page-size 16",
    "attention --heads 32 --kv-heads 8 --keys 4096 --head-size 128 --cache f16 --threads 16",
];

/// A call that cannot be planned has no algorithm.
#[derive(Default, Serialize, Deserialize)]
pub struct AuditedPlan {
    pub call: String,
    /// Counted from 1, if the call has several plans.
    pub phase: Option<usize>,
    pub algorithm: Option<String>,
    pub transposed: bool,
    pub kernel: Option<String>,
    pub routine: Option<String>,
    pub extractor: Option<String>,
    pub blocking: Option<String>,
    pub threads: usize,
}

pub struct Calls(Vec<(&'static str, Call)>);

impl Calls {
    pub fn new() -> Self {
        Self(CALLS.iter().map(|&words| (words, Call::new(words).expect("the listed calls are valid"))).collect())
    }

    pub fn audit(&self, dispatcher: &Dispatcher) -> Vec<AuditedPlan> {
        let audited = self.0.iter().flat_map(|(words, call)| match call.plans(dispatcher) {
            Ok(plans) => {
                let phases = (1..).map(|phase| (plans.len() > 1).then_some(phase));
                plans.iter().zip(phases).map(|(own, phase)| AuditedPlan::new(words, phase, &own.plan)).collect_vec()
            }
            Err(_) => vec![AuditedPlan { call: words.to_string(), ..AuditedPlan::default() }],
        });
        audited.collect()
    }
}

impl AuditedPlan {
    fn new(call: &str, phase: Option<usize>, plan: &PlanSummary) -> Self {
        Self {
            call: call.into(),
            phase,
            algorithm: Some(plan.algorithm.into()),
            transposed: plan.is_transposed,
            kernel: plan.choice.map(|choice| choice.kernel.name.into()),
            routine: plan.routine.map(|row| row.name.into()),
            extractor: plan.choice.and_then(|choice| choice.extractor).map(|row| row.name.into()),
            blocking: Some(plan.blocking.to_string()),
            threads: plan.blocking.threads,
        }
    }
}
