//! A CPU's choice of routine for each operation and type.

use itertools::Itertools;
use millstone::dispatch::Dispatcher;
use serde::{Deserialize, Serialize};

#[derive(PartialEq, Serialize, Deserialize)]
pub struct AuditedRoutine {
    pub operation: String,
    pub r#type: String,
    pub routine: Option<String>,
    pub gaps: Vec<String>,
}

/// Covers every operation and type that any architecture has a row for.
pub fn audit(dispatcher: &Dispatcher) -> Vec<AuditedRoutine> {
    let subjects = dispatcher.inventory().routines().map(|row| (row.operation, row.data));
    let subjects = subjects.sorted_by_key(|(operation, data)| (data.name(), operation.name())).dedup();
    let audited = subjects.map(|(operation, data)| {
        let choice = dispatcher.routine(operation, data);
        let gap = choice.map_or(Some("no routine"), |row| row.needs.is_empty().then_some("portable"));
        AuditedRoutine {
            operation: operation.name().into(),
            r#type: data.name().into(),
            routine: choice.map(|row| row.name.into()),
            gaps: gap.into_iter().map(String::from).collect(),
        }
    });
    audited.collect()
}
