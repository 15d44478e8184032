//! Fills a block with the uniform draws of consecutive elements.

use super::stage::Compute;
use super::vector::{F32Vector, MAX_LANES, Vectorised};
use crate::formula::{threefry, uniform, words};

/// How far past its end a block may be written.
pub const OVERRUN: usize = 2 * MAX_LANES;

/// The draws of `length` elements from `first` on. `to` must have room for [`OVERRUN`] more.
pub struct Draws<T> {
    pub key: u64,
    pub first: u64,
    pub length: usize,
    pub to: *mut T,
}

impl<T: Compute> Vectorised for Draws<T> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let [low, high] = words(self.key);
        let key = [V::Bits::from(low), V::Bits::from(high)];
        let mut done = 0;
        while done < self.length {
            let index = self.first + done as u64;
            let [low, high] = words(index / 2);
            let [even_words, odd_words] = threefry(key, [V::counting_from(low), V::Bits::from(high)]);
            let mut even = [0f32; MAX_LANES];
            let mut odd = [0f32; MAX_LANES];
            // SAFETY: the arrays hold any vector, and `to` has room for two past `length`.
            unsafe {
                uniform::<V>(even_words).store(even.as_mut_ptr());
                uniform::<V>(odd_words).store(odd.as_mut_ptr());
                if index % 2 == 1 {
                    self.to.add(done).write(odd[0].into());
                    done += 1;
                    continue;
                }
                for lane in 0..V::LANES {
                    self.to.add(done + 2 * lane).cast::<[T; 2]>().write([even[lane].into(), odd[lane].into()]);
                }
            }
            // Lanes past a carry into the counter's high word are drawn again.
            done += 2 * (V::LANES as u64).min((1 << 32) - u64::from(low)) as usize;
        }
    }
}
