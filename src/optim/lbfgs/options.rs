//! The options of L-BFGS.

use crate::config::{choice, options, require};
use crate::optim::method::require_non_negative;

choice! {
    /// How L-BFGS chooses how far to go.
    LineSearch, "line search" {
        /// Until the loss has fallen enough, and its slope has flattened enough.
        StrongWolfe = "strong_wolfe",
    }
}

options! {
    /// The options of [`LBFGS`](super::LBFGS).
    #[derive(Copy)]
    LBFGSOptions {
        /// How much of each direction to go, or to try first.
        lr: f64 = 1.0,
        /// The most iterations in one step.
        max_iter: usize = 20,
        /// The most evaluations of the loss in one step. With none, a quarter more than `max_iter`.
        max_eval: Option<usize> as usize = None,
        /// A step ends when no element of the gradient is larger.
        tolerance_grad: f64 = 1e-7,
        /// It also ends when the loss or the weights change by less.
        tolerance_change: f64 = 1e-9,
        /// How many iterations are remembered. Each takes twice the memory of the weights.
        history_size: usize = 100,
        /// With none, it goes `lr` of each direction.
        line_search_fn: Option<LineSearch> as LineSearch = None,
        /// Whether to go up the gradient.
        maximize: bool = false,
    }
    check {
        require_non_negative!(lr, tolerance_grad, tolerance_change);
        require!(history_size > 0, history_size, "at least 1");
    }
}
