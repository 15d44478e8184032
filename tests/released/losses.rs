//! Every loss as a function and as a variant of `Loss`, and `Weights`.

use std::f64::consts::LN_2;

use candle_core::{Result, Tensor};
use candle_layers::loss::{
    self, BCEOptions, BCEWithLogitsOptions, CrossEntropyOptions, HuberOptions, KLDivOptions, L1Options, Loss,
    MSEOptions, NLLOptions, Reduction, SmoothL1Options, Weights,
};

use crate::check::{CPU, close, matrix, reads_as, vector};
use crate::making::variant;

/// A row is a variant, its function and that one's value, and then the same for the function that takes options.
macro_rules! losses {
    ($input:expr, $target:expr; $(
        $name:ident: $plain:ident => $by_default:expr, $with:ident($options:expr) => $expected:expr;
    )*) => {$(
        let (input, target) = ($input, $target);
        close(&loss::$plain(&input, &target)?, &[$by_default]);
        close(&loss::$with(&input, &target, $options)?, &[$expected]);
        let any = variant!(Loss, $name, concat!(stringify!($name), "Loss"), $options);
        close(&any.forward(&input, &target)?, &[$expected]);
    )*};
}

pub fn run() -> Result<()> {
    distances()?;
    chances()?;

    let weights = Weights::from(vector(&[1.0, 2.0]));
    close(weights.tensor(), &[1.0, 2.0]);
    assert_eq!(weights, Weights::from(vec![1.0, 2.0]));
    reads_as!([1, 2], weights);
    Ok(())
}

/// The distances are 0.5 and 3.
fn distances() -> Result<()> {
    losses! {
        vector(&[1.5, -1.0]), vector(&[1.0, 2.0]);
        MSE: mse_loss => 4.625, mse_loss_with(MSEOptions::default().reduction(Reduction::Sum)) => 9.25;
        L1: l1_loss => 1.75, l1_loss_with(L1Options::default().reduction(Reduction::Sum)) => 3.5;
        SmoothL1: smooth_l1_loss => 1.3125, smooth_l1_loss_with(SmoothL1Options::default().beta(2.0)) => 1.03125;
        Huber: huber_loss => 1.3125, huber_loss_with(HuberOptions::default().delta(2.0)) => 2.0625;
    }
    Ok(())
}

/// The chances are 1/4 and 3/4, which cost `low` and `high`.
fn chances() -> Result<()> {
    let (low, high) = (2.0 * LN_2, -0.75f64.ln());
    let (mean, weighted) = ((low + high) / 2.0, (3.0 * low + high) / 4.0);
    let (logarithms, classes) = (matrix([[-low, -high], [-low, -high]]), Tensor::new(&[0u32, 1], CPU)?);
    losses! {
        logarithms.clone(), classes.clone();
        NLL: nll_loss => mean, nll_loss_with(NLLOptions::default().weight([3.0, 1.0])) => weighted;
        CrossEntropy: cross_entropy => mean,
            cross_entropy_with(CrossEntropyOptions::default().weight([3.0, 1.0])) => weighted;
    }
    losses! {
        vector(&[0.25, 0.75]), vector(&[1.0, 1.0]);
        BCE: binary_cross_entropy => mean, binary_cross_entropy_with(BCEOptions::default().weight([2.0, 0.0])) => low;
    }
    losses! {
        vector(&[high - low, low - high]), vector(&[1.0, 1.0]);
        BCEWithLogits: binary_cross_entropy_with_logits => mean,
            binary_cross_entropy_with_logits_with(BCEWithLogitsOptions::default().pos_weight([2.0, 0.0])) => low;
    }
    losses! {
        matrix([[-low, -high]]), matrix([[1.0, 0.0]]);
        KLDiv: kl_div => low / 2.0, kl_div_with(KLDivOptions::default().reduction(Reduction::BatchMean)) => low;
    }
    close(&loss::cross_entropy(&logarithms, &matrix([[0.5, 0.5], [0.5, 0.5]]))?, &[mean]);

    // The bias evens the chances out.
    let (eye, bias, options) = (matrix([[1.0, 0.0], [0.0, 1.0]]), vector(&[low, high]), CrossEntropyOptions::default());
    close(&loss::linear_cross_entropy(&logarithms, &eye, &classes)?, &[mean]);
    close(&loss::linear_cross_entropy_with(&logarithms, &eye, Some(&bias), &classes, options)?, &[LN_2]);
    Ok(())
}
