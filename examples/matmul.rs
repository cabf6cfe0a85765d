//! Multiplies a 2 x 3 matrix by a 3 x 2 one.

use millstone::{MatMut, MatRef};

fn main() -> millstone::Result<()> {
    let a = MatRef::row_major(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], 2, 3)?;
    let b = MatRef::row_major(&[7.0, 8.0, 9.0, 10.0, 11.0, 12.0], 3, 2)?;
    let mut c = [0.0; 4];
    millstone::matmul(a, b, MatMut::row_major(&mut c, 2, 2)?)?;
    println!("{c:?}");
    assert_eq!(c, [58.0, 64.0, 139.0, 154.0]);
    Ok(())
}
