//! Copies a column-major tile of f32 into a row-major block.

/// How many of the source's runs are read side by side. Each step then fills half a cache line of four rows.
const RUNS: usize = 8;

/// # Safety
/// `from` must hold `columns` runs of `rows` values, `stride` apart, and `to` must have room for them all.
pub unsafe fn gather(from: *const f32, stride: usize, to: *mut f32, rows: usize, columns: usize) {
    let whole_rows = rows - rows % 4;
    let whole_columns = columns - columns % RUNS;
    // SAFETY: every row and column below is within the tile.
    unsafe {
        for left in (0..whole_columns).step_by(RUNS) {
            for row in (0..whole_rows).step_by(4) {
                for column in [left, left + 4] {
                    let quad = [0, 1, 2, 3].map(|i| from.add((column + i) * stride + row).cast::<[f32; 4]>().read());
                    for (i, values) in transpose(quad).into_iter().enumerate() {
                        to.add((row + i) * columns + column).cast::<[f32; 4]>().write(values);
                    }
                }
            }
        }
        for column in 0..columns {
            for row in if column < whole_columns { whole_rows } else { 0 }..rows {
                to.add(row * columns + column).write(from.add(column * stride + row).read());
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose(quad: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d] = bytemuck::cast(quad);
    // SAFETY: every x86-64 has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn transpose(quad: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    [0, 1, 2, 3].map(|row| quad.map(|column| column[row]))
}
