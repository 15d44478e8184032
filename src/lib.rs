#![doc = include_str!("../README.md")]

// The kernel tests share their table of ops with the integration tests.
#[cfg(test)]
extern crate self as candle_layers;

mod activation;
pub mod checkpoint;
mod config;
mod init;
mod kernel;
mod layer;
pub mod loss;
pub mod optim;
mod random;
mod tree;

pub use activation::*;
#[doc(hidden)]
pub use candle_core::Result as __Result;
pub use checkpoint::{LoadOptions, LoadReport, SaveOptions};
pub use init::*;
#[doc(hidden)]
pub use kernel::isolate_backward as __isolate_backward;
pub use kernel::{Formula, Real};
pub use layer::*;
pub use random::Generator;
#[doc(hidden)]
pub use tree::{__Field, __FieldKind};
pub use tree::{AsLayer, Container, Layer, Member, MemberMut, Visitor, VisitorMut};

/// Compiles the code in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident),*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }
    pages!(activations, initialisation, tree, checkpoints, configs, training, pytorch, architecture);
}
