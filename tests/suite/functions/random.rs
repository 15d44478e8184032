//! Seeded draws.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_layers::Generator;
use candle_layers::functional as f;

use crate::CPU;
use crate::common::*;

const DRAWS: usize = 20_000;
const WEIGHTS: [f64; 5] = [0.0, 1.0, 3.0, 0.0, 4.0];

#[test]
fn rand_and_randn_follow_pytorchs_stream() -> Result<()> {
    for (device, dtype) in targets().into_iter().filter(|(_, dtype)| dtype.size_in_bytes() > 2) {
        let (name, tolerance) = if dtype == DType::F64 { ("float64", 1e-12) } else { ("float32", 5e-6) };
        let generator = &mut Generator::new(9);
        for index in 0..4 {
            let [uniform, normal] = ["rand", "randn"].map(|kind| answer(&format!("{kind}/torch.{name}/{index}")));
            let drawn = f::rand(uniform.shape(), dtype, &device, generator)?;
            assert_eq!((drawn.dims(), drawn.dtype(), values(&drawn)), (uniform.dims(), dtype, values(&uniform)));
            let drawn = f::randn(normal.shape(), dtype, &device, generator)?;
            assert_eq!((drawn.dims(), drawn.dtype()), (normal.dims(), dtype));
            check_close(&values(&drawn), &values(&normal), 0.0, tolerance).with_context(|| format!("draw {index}"))?;
        }
    }
    Ok(())
}

#[test]
fn rounding_never_takes_rand_to_one() -> Result<()> {
    for (device, dtype) in targets() {
        let drawn = f::rand(DRAWS, dtype, &device, &mut Generator::new(0))?;
        assert_eq!((drawn.dims(), drawn.dtype()), (&[DRAWS][..], dtype));
        assert!(values(&drawn).iter().all(|value| (0.0..1.0).contains(value)), "{dtype:?}");
    }
    Ok(())
}

/// Allows four standard deviations, so an id whose chance is zero must never come.
#[track_caller]
fn assert_frequencies(ids: &Tensor, chances: [f64; 5]) {
    let ids = values(ids);
    assert_eq!(ids.len(), DRAWS);
    for (id, chance) in chances.into_iter().enumerate() {
        let share = ids.iter().filter(|&&drawn| drawn == id as f64).count() as f64 / DRAWS as f64;
        let deviation = (chance * (1.0 - chance) / DRAWS as f64).sqrt();
        assert!((share - chance).abs() <= 4.0 * deviation, "{id} has a share of {share}, but a chance of {chance}");
    }
}

#[test]
fn each_row_is_drawn_from_in_proportion_to_its_weights() -> Result<()> {
    let others = [6.0, 0.0, 0.0, 10.0, 0.0];
    for (device, dtype) in targets() {
        let weights = vector(&[WEIGHTS, others].concat(), &device, dtype).reshape((2, 5))?;
        let ids = f::multinomial(&weights, DRAWS, true, &mut Generator::new(0))?;
        assert_eq!((ids.dims(), ids.dtype()), (&[2, DRAWS][..], DType::U32));
        assert_frequencies(&ids.get(0)?, WEIGHTS.map(|weight| weight / 8.0));
        assert_frequencies(&ids.get(1)?, others.map(|weight| weight / 16.0));
    }
    Ok(())
}

#[test]
fn without_replacement_each_draw_is_from_those_that_are_left() -> Result<()> {
    let weights = vector(&WEIGHTS, CPU, DType::F32).broadcast_as((DRAWS, 5))?;
    let ids = f::multinomial(&weights, 3, false, &mut Generator::new(0))?;
    for mut row in ids.to_vec2::<u32>()? {
        row.sort();
        assert_eq!(row, [1, 2, 4]);
    }
    assert_frequencies(&ids.narrow(1, 0, 1)?, WEIGHTS.map(|weight| weight / 8.0));
    let as_second = |id: usize| {
        let after = |first: usize| WEIGHTS[first] / 8.0 * WEIGHTS[id] / (8.0 - WEIGHTS[first]);
        (0..5).filter(|&first| first != id).map(after).sum()
    };
    assert_frequencies(&ids.narrow(1, 1, 1)?, std::array::from_fn(as_second));
    Ok(())
}

#[test]
fn a_seed_fixes_the_draws_on_every_device() -> Result<()> {
    for replacement in [false, true] {
        let two_draws = |device, seed| -> Result<[Vec<u32>; 2]> {
            let (weights, generator) = (Tensor::ones(50, DType::F32, device)?, &mut Generator::new(seed));
            let mut draw = || f::multinomial(&weights, 20, replacement, generator)?.to_vec1();
            Ok([draw()?, draw()?])
        };
        let (first, devices) = (two_draws(CPU, 1)?, devices());
        assert_ne!(first[0], first[1]);
        assert_ne!(two_draws(CPU, 2)?, first);
        for device in &devices {
            assert_eq!(two_draws(device, 1)?, first);
        }
    }
    Ok(())
}

#[test]
fn a_refused_call_draws_nothing() -> Result<()> {
    let generator = &mut Generator::new(9);
    // Only the second row is at fault.
    let weights = Tensor::new(&[[1f32, 2.0], [1.0, -1.0]], CPU)?;
    for replacement in [false, true] {
        assert_refused(f::multinomial(&weights, 2, replacement, generator), &["multinomial"]);
    }
    assert_refused(f::randn(3, DType::U32, CPU, generator), &["randn"]);
    assert_eq!(values(&f::rand(3, DType::F32, CPU, generator)?), values(&answer("rand/torch.float32/0")));
    Ok(())
}
