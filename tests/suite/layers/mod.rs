//! The layers that take or give several tensors, and those that are composed of other ops.

mod dropout;
mod faults;
mod pytorch;
