//! Dropping a graph of any depth.

use std::any::Any;
use std::cell::RefCell;

thread_local! {
    /// `Some` while a drop is under way on this thread.
    static WAITING: RefCell<Option<Vec<Box<dyn Any>>>> = const { RefCell::new(None) };
}

/// Drops `value`. If that leads back here, the inner value waits until the outer one has gone.
pub fn drop_without_recursion(value: impl Any) {
    /// Ends the drop, after a panic too.
    struct Finish;

    impl Drop for Finish {
        fn drop(&mut self) {
            WAITING.take();
        }
    }

    // While the thread itself ends, the list may be gone. Then the closure drops the value.
    let _ = WAITING.try_with(|waiting| {
        if let Some(waiting) = &mut *waiting.borrow_mut() {
            return waiting.push(Box::new(value));
        }
        waiting.replace(Some(Vec::new()));
        let _finish = Finish;
        drop(value);
        while let Some(next) = WAITING.with_borrow_mut(|waiting| waiting.as_mut()?.pop()) {
            drop(next);
        }
    });
}
