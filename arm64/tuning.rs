//! The tuning of 64-bit Arm cores. None was measured: they keep Zen 5's proportions, at their own number of 128-bit
//! multiply-add pipes. Routines run on NEON, whatever other units a core has.

use crate::isa::Cpu;
use crate::tuning::Tuning;

const ONE_PIPE: Tuning = Tuning::two_pipes("neon-1-pipe", 16).with_pipes(1.0);
const TWO_PIPES: Tuning = Tuning::two_pipes("neon-2-pipes", 16);
const FOUR_PIPES: Tuning = Tuning::two_pipes("neon-4-pipes", 16).with_pipes(4.0);

pub(super) fn of(cpu: &Cpu) -> Tuning {
    match cpu.core {
        "cortex-a35" | "cortex-a53" | "cortex-a55" | "cortex-a57" | "cortex-a72" | "cortex-a73" => ONE_PIPE,
        core if ["cortex-x", "neoverse-v", "apple", "oryon"].iter().any(|family| core.starts_with(family)) => {
            FOUR_PIPES
        }
        _ => TWO_PIPES,
    }
}
