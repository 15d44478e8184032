//! What the graph keeps, and for how long, counted in activations.

use anyhow::Result;
use candle_core::{Module, Tensor, bail};
use candle_layers::functional::{add, narrow, reshape, transpose};
use candle_layers::{Layer, LayerNormOptions, autograd, scaled_dot_product_attention, swiglu_pair};

use crate::buffers::{COUNTED, count};
use crate::common::random;
use crate::probe::probe;
use crate::{CPU, PASSES, linear, random_variable, tanh};

const WIDTH: usize = COUNTED.1;

fn eight_tanh(x: &Tensor) -> candle_core::Result<Tensor> {
    (0..8).try_fold(x.clone(), |x, _| tanh(&x))
}

#[test]
fn a_chain_needs_the_same_few_buffers_to_go_back_however_long_it_is() -> Result<()> {
    let x = random_variable(COUNTED, 0);
    for (name, backward) in PASSES {
        let short = tanh(&x)?;
        let long = eight_tanh(&x)?;
        assert_eq!(count(|| backward(&long)).1.made, count(|| backward(&short)).1.made, "{name}");
    }
    Ok(())
}

#[test]
fn an_op_keeps_only_what_its_backward_pass_reads() -> Result<()> {
    let x = random_variable(COUNTED, 0);
    let (sum, counts) = count(|| (0..8).try_fold(x.clone(), |sum, _| add(&sum, &x)));
    assert_eq!(counts.alive, 1, "only the last sum");

    let mut frozen = linear(WIDTH, WIDTH, 0);
    frozen.freeze("")?;
    let (_y, counts) = count(|| frozen.forward(&frozen.forward(&x)?));
    assert_eq!(counts.alive, 1, "a frozen layer has no use for its input");

    let sum = sum?;
    let (_view, counts) = count(|| narrow(&transpose(&reshape(&sum, (1, (), WIDTH))?, 0, 1)?, 0, 0, COUNTED.0));
    assert_eq!(counts.made, 0, "views copy nothing");
    Ok(())
}

#[test]
fn our_backward_frees_what_each_op_kept() -> Result<()> {
    let layer = linear(WIDTH, WIDTH, 0);
    let x = random(COUNTED, 0);
    for (name, backward) in PASSES {
        let (loss, forward) = count(|| eight_tanh(&layer.forward(&x)?));
        assert_eq!(forward.alive, 9);
        let loss = loss?;
        let (gradients, counts) = count(|| backward(&loss));
        drop(gradients?);
        assert_eq!(counts.alive, if name == "autograd::backward" { -8 } else { 0 });
    }
    Ok(())
}

#[test]
fn no_gradient_is_computed_that_nobody_wants() -> Result<()> {
    let data = random(COUNTED, 0);
    let tracked = random_variable(COUNTED, 1);
    let made_going_back = |loss: Tensor| count(|| autograd::backward(&loss).unwrap()).1.made;

    let layer = linear(WIDTH, 3, 0);
    assert_eq!(made_going_back(layer.forward(&data)?), 0);
    assert_eq!(made_going_back(layer.forward(&tracked)?), 1);

    let norm = LayerNormOptions::new(vec![WIDTH]).build(data.dtype(), CPU)?;
    assert_eq!(made_going_back(norm.forward(&data)?), 0);
    assert_eq!(made_going_back(swiglu_pair(&data, &tracked)?), 1);
    assert_eq!(made_going_back(swiglu_pair(&tracked, &tracked)?), 2);
    Ok(())
}

#[test]
fn no_grad_and_recompute_keep_no_insides() -> Result<()> {
    let x = random_variable(COUNTED, 0);
    let (y, counts) = count(|| autograd::no_grad(|| eight_tanh(&x)));
    assert!(!y?.track_op());
    assert_eq!((counts.alive, counts.peak), (1, 2));

    let block = |x: Tensor, _| autograd::recompute([&x], |[x]| eight_tanh(x));
    let (y, counts) = count(|| (0..4).try_fold(x.clone(), block));
    assert_eq!(counts.alive, 4, "one for each block");
    let y = y?;
    let (_, counts) = count(|| autograd::backward(&y).unwrap());
    assert!(counts.peak <= 11, "one block's insides at a time, but {} buffers", counts.peak);
    Ok(())
}

#[test]
fn a_pass_that_fails_or_panics_leaves_nothing_behind() -> Result<()> {
    let x = random_variable(COUNTED, 0);
    let hooks: [fn(&Tensor) -> candle_core::Result<()>; 3] = [|_| Ok(()), |_| bail!("no"), |_| panic!("on purpose")];
    for (name, backward) in PASSES {
        for hook in hooks {
            let (_, counts) = count(|| -> Result<()> {
                // When the probe runs, a gradient is already waiting for `early`.
                let early = eight_tanh(&x)?;
                let loss = add(&tanh(&probe(&tanh(&early)?, hook)?)?, &transpose(&early, 0, 0)?)?;
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| backward(&loss)));
                Ok(())
            });
            assert!(counts.made > 12);
            assert_eq!(counts.alive, 0, "{name}");
        }
    }
    Ok(())
}

#[test]
fn gradients_do_not_hold_the_graph() -> Result<()> {
    let layer = linear(WIDTH, WIDTH, 0);
    let x = random(COUNTED, 0);
    let (_gradients, counts) = count(|| autograd::backward(&eight_tanh(&layer.forward(&x)?.sin()?)?.sqr()?.sum_all()?));
    assert_eq!(counts.alive, 0);
    Ok(())
}

#[test]
fn attention_on_the_cpu_never_holds_its_scores_and_copies_no_head() -> Result<()> {
    let (queries, keys) = COUNTED;
    let attend = |query: &Tensor, key: &Tensor| -> Result<_> {
        Ok(autograd::backward(&scaled_dot_product_attention(query, key, key, None, Default::default())?)?)
    };
    let (gradients, counts) = count(|| attend(&random_variable((queries, 2), 0), &random_variable((keys, 2), 1)));
    gradients?;
    assert_eq!(counts.made, 0);

    let x = tanh(&random_variable(COUNTED, 0))?;
    let heads = transpose(&reshape(&x, (queries, WIDTH, 1))?, 0, 1)?;
    let (mixed, counts) = count(|| {
        let mixed = scaled_dot_product_attention(&heads, &heads, &heads, None, Default::default())?;
        reshape(&transpose(&mixed, 0, 1)?, COUNTED)
    });
    mixed?;
    assert_eq!(counts.made, 1, "the output");
    Ok(())
}

#[test]
fn views_cost_no_memory_once_they_are_dropped() -> Result<()> {
    let long_lived = tanh(&random_variable(100_000, 0))?;
    let read = |start| tanh(&reshape(&narrow(&long_lived, 0, start, 1)?, (1, 1))?).map(drop);
    let (outcome, counts) = count(|| (0..100_000).try_for_each(read));
    outcome?;
    // This thread may have been the one to grow a table that all tests share.
    assert!(counts.bytes < 16 << 20, "{} bytes", counts.bytes);
    Ok(())
}
