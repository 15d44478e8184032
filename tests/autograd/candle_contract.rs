//! What the graph relies on in candle's backward pass. If one of these fails, that version of candle is not safe to
//! use: `docs/architecture.md` says what each is for.

use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use candle_core::{CpuStorage, CustomOp1, Layout, Shape, Tensor};

use crate::common::values;
use crate::probe::probe;
use crate::{CPU, random_variable, variable};

/// The identity, with a backward method that is given the gradient and says what to return.
struct Returning<F>(F);

impl<F: Fn(&Tensor) -> candle_core::Result<Tensor>> CustomOp1 for Returning<F> {
    fn name(&self) -> &'static str {
        "returning"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, grad: &Tensor) -> candle_core::Result<Option<Tensor>> {
        (self.0)(grad).map(Some)
    }
}

#[test]
fn even_a_first_gradient_is_summed_into_storage_of_its_own() -> Result<()> {
    let [a, b] = [0, 1].map(|seed| random_variable(2, seed));
    let gradients = (&a + &b)?.backward()?;
    gradients.get(&a).context("no gradient")?.zero_set()?;
    assert_eq!(values(gradients.get(&b).context("no gradient")?), [1.0; 2], "two variables share one gradient");

    let held = Tensor::new(&[3f32, 4.0], CPU)?;
    let given = held.clone();
    let gradients = a.apply_op1(Returning(move |_: &Tensor| Ok(given.clone())))?.backward()?;
    gradients.get(&a).context("no gradient")?.zero_set()?;
    assert_eq!(values(&held), [3.0, 4.0], "candle kept a custom op's gradient as it was");
    Ok(())
}

#[test]
fn a_tracked_gradient_lives_until_its_tensors_op_has_run() -> Result<()> {
    let token = Arc::new(Mutex::new(Weak::new()));
    let seen = token.clone();
    let inner = probe(&random_variable(2, 0), move |_| {
        assert_eq!(seen.lock().unwrap().strong_count(), 1, "candle dropped the graph of a gradient early");
        Ok(())
    })?;
    let made = token.clone();
    let outer = inner.apply_op1(Returning(move |grad: &Tensor| {
        let held = Arc::new(());
        *made.lock().unwrap() = Arc::downgrade(&held);
        variable(grad).apply_op1(Returning(move |grad: &Tensor| grad * Arc::strong_count(&held) as f64))
    }))?;
    let _gradients = outer.backward()?;
    assert_eq!(token.lock().unwrap().strong_count(), 0, "candle kept the graph of a gradient after its pass");
    Ok(())
}

#[test]
fn one_pass_lends_every_custom_op_its_gradient_at_one_address() -> Result<()> {
    let addresses = Arc::new(Mutex::new(Vec::new()));
    let noting = |x: Tensor| {
        let addresses = addresses.clone();
        x.apply_op1(Returning(move |grad: &Tensor| {
            addresses.lock().unwrap().push(std::ptr::from_ref(grad).addr());
            Ok(grad.clone())
        }))
    };
    noting(noting(random_variable(2, 0))?.sqr()?)?.backward()?;
    let addresses = addresses.lock().unwrap();
    assert_eq!(addresses[..], [addresses[0]; 2]);
    Ok(())
}
