//! What the caches must do that candle-nn's don't.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor, Var};
use candle_layers::autograd::{backward, no_grad};
use candle_layers::nn::kv_cache::{Cache, RotatingCache, ScatteredCacheBuilder};

use crate::CPU;
use crate::common::{message, values};

fn row(values: &[f32]) -> Tensor {
    Tensor::new(values, CPU).unwrap()
}

#[test]
fn tracked_and_untracked_positions_mix_in_any_order() -> Result<()> {
    let tracked = Var::new(&[2f32], CPU)?;
    let mut cache = Cache::new(0, 8);
    for part in [&row(&[1.]), &tracked, &row(&[3.]), &tracked] {
        cache.append(part)?;
    }
    let all = cache.current_data()?.context("it is empty")?;
    assert_eq!(values(&all), [1., 2., 3., 2.]);
    let gradients = backward(&(all * row(&[1., 10., 100., 1000.]))?)?;
    assert_eq!(values(gradients.get(&tracked).context("no gradient")?), [1010.]);

    assert!(no_grad(|| cache.all_data().is_some()) && cache.all_data().as_ref().is_some_and(Tensor::track_op));

    no_grad(|| cache.append(&tracked))?;
    assert_eq!(values(cache.all_data().as_ref().context("it is empty")?), [1., 2., 3., 2., 2., 0., 0., 0.]);
    Ok(())
}

#[test]
fn clones_go_on_apart() -> Result<()> {
    let mut first = Cache::new(0, 8);
    first.append(&row(&[1.]))?;
    let mut second = first.clone();
    first.append(&row(&[2.]))?;
    second.append(&row(&[3.]))?;
    assert_eq!([first, second].map(|cache| values(&cache.current_data().unwrap().unwrap())), [[1., 2.], [1., 3.]]);

    let mut builder = ScatteredCacheBuilder::new(1, 2, DType::F32, CPU)?;
    let mut first = builder.make_cache(1, 1)?;
    let second = first.clone();
    let one = Tensor::ones((1, 1, 1, 1), DType::F32, CPU)?;
    let places = builder.indices_and_mask(1, &[true])?;
    no_grad(|| first.append(&one, &one, &places))?;
    assert_eq!([values(first.k()), values(second.k())], [[1., 0.], [0., 0.]]);
    Ok(())
}

/// As when only the queries' projection is trained.
#[test]
fn frozen_keys_that_a_graph_has_saved_are_not_overwritten() -> Result<()> {
    let query = Var::new(&[1f32, 1.], CPU)?;
    let mut rotating = RotatingCache::new(0, 2);
    rotating.append(&row(&[3.]))?;
    let scores = query.mul(&rotating.append(&row(&[4.]))?)?;
    rotating.append(&row(&[9.]))?;
    assert_eq!(values(scores.backward()?.get(&query).context("no gradient")?), [3., 4.]);

    let mut builder = ScatteredCacheBuilder::new(1, 2, DType::F32, CPU)?;
    let mut scattered = builder.make_cache(1, 1)?;
    let mut append = |key: f32| {
        let key = Tensor::full(key, (1, 1, 1, 1), CPU)?;
        scattered.append(&key, &key, &builder.indices_and_mask(1, &[true])?)?.0.flatten_all()
    };
    let scores = query.mul(&no_grad(|| append(3.))?)?;
    no_grad(|| append(9.))?;
    assert_eq!(values(scores.backward()?.get(&query).context("no gradient")?), [3., 0.]);
    Ok(())
}

#[test]
fn what_was_appended_is_a_copy() -> Result<()> {
    let source = Var::new(&[1f32], CPU)?;
    let held = RotatingCache::new(0, 2).append(&source)?;
    source.set(&row(&[2.]))?;
    assert_eq!(values(&held), [1.]);
    Ok(())
}

#[test]
fn a_cache_with_no_room_is_an_error() {
    assert!(message(Cache::new(0, 0).append(&row(&[1.]))).contains("at least 1"));
    assert!(message(RotatingCache::new(0, 0).append(&row(&[1.]))).contains("at least 1"));
    assert!(message(ScatteredCacheBuilder::new(1, 0, DType::F32, CPU)).contains("at least 1"));
}
