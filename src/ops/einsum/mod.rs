//! Einstein's summation: `equation` reads the notation, and `contract` computes it from products and sums.

mod contract;
mod equation;

pub use contract::einsum;
