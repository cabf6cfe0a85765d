//! Prints where the code of each built kernel's full tile lies, for a disassembler or `scripts/model-loops`.
//!
//! Generated kernels have no symbol of their row's name. Each line has a name and a distance from the symbol `anchor`.

use millstone::inventory::Inventory;

#[unsafe(no_mangle)]
extern "C" fn anchor() {}

fn main() {
    for kernel in Inventory::builtin().kernels() {
        if let Some(tiles) = kernel.entry() {
            let distance = tiles(kernel.tile) as *const () as isize - anchor as *const () as isize;
            println!("{} {}", kernel.name, distance);
        }
    }
}
