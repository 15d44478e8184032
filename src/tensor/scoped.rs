//! Settings that hold for one closure on one thread.

use std::cell::Cell;
use std::thread::LocalKey;

/// Runs `work` with `value` in `slot`, and gives what the slot held at its end too. The earlier value comes back after
/// a panic as well.
pub fn with_value<V, T>(slot: &'static LocalKey<Cell<V>>, value: V, work: impl FnOnce() -> T) -> (T, V) {
    struct Restore<V: 'static> {
        slot: &'static LocalKey<Cell<V>>,
        earlier: Option<V>,
    }

    impl<V> Restore<V> {
        fn swap_back(&mut self) -> Option<V> {
            let earlier = self.earlier.take()?;
            Some(self.slot.replace(earlier))
        }
    }

    impl<V> Drop for Restore<V> {
        fn drop(&mut self) {
            self.swap_back();
        }
    }

    let mut restore = Restore { slot, earlier: Some(slot.replace(value)) };
    let result = work();
    (result, restore.swap_back().expect("nothing else swaps it"))
}

/// Calls `visit` on what `slot` holds, if it holds anything. The slot is empty meanwhile.
pub fn visit_value<V, T>(slot: &'static LocalKey<Cell<Option<V>>>, visit: impl FnOnce(&mut V) -> T) -> Option<T> {
    let mut value = slot.take()?;
    let result = visit(&mut value);
    slot.set(Some(value));
    Some(result)
}
