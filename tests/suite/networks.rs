//! The networks of the `networks` benchmark, at a small size, against PyTorch's twins.

#[path = "../../benches/networks/models/mod.rs"]
mod models;

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use candle_layers::{LoadOptions, autograd, checkpoint};
use models::{Batch, ConvNeXt, Dino, Experts, GraphAttention, Network, Parts, Policy, Size, UNet};
use serde::Deserialize;

use crate::CPU;
use crate::common::{epsilon, values};

/// Each dtype, and how many times PyTorch's error in it ours may be. In f32 that error is a few roundings, which
/// another order of summing or another approximation of `exp` can multiply.
const ALLOWANCES: [(DType, f64); 2] = [(DType::F32, 16.0), (DType::BF16, 4.0)];

/// The loss, and each trainable parameter's gradient, by name.
type Answers = BTreeMap<String, Vec<f64>>;

#[derive(Deserialize)]
struct Record {
    size: Size,
    /// For each dtype and answer, the distance from PyTorch's result to its result in f64.
    errors: HashMap<String, HashMap<String, f64>>,
}

fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn tensors_under(path: &str, prefix: &str) -> Result<HashMap<String, Tensor>> {
    let all = checkpoint::read(path, CPU)?.into_iter();
    Ok(all.filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor))).collect())
}

fn answers_in(dtype: DType, mut network: impl Network, inputs: &Batch) -> Result<Answers> {
    network.to_dtype(dtype)?;
    let mut batch = inputs.clone();
    for input in batch.values_mut() {
        *input = input.to_dtype(if input.dtype().is_float() { dtype } else { DType::U32 })?;
    }
    let loss = network.loss(&batch)?;
    let gradients = autograd::backward(&loss)?;
    let parameters = network.named_parameters().into_iter();
    let gradients = parameters.filter_map(|(name, weight)| Some((name, values(gradients.get(&weight)?))));
    Ok(gradients.chain([("loss".to_owned(), values(&loss))]).collect())
}

/// A line for each answer that is further from `exact` than `allowance` times PyTorch's error.
fn faults(ours: &Answers, exact: &Answers, errors: &HashMap<String, f64>, dtype: DType, allowance: f64) -> Vec<String> {
    let size = |name: &String| norm(exact[name].iter().copied());
    // PyTorch's error in a small tensor may be near zero by luck, so none counts as less than its median one.
    let mut relative_errors = Vec::from_iter(exact.keys().map(|name| errors[name] / size(name)));
    relative_errors.sort_by(f64::total_cmp);
    let least = relative_errors[relative_errors.len() / 2].max(epsilon(dtype) / 2.0);
    let fault = |name| {
        let error = norm(ours[name].iter().zip(&exact[name]).map(|(ours, exact)| ours - exact));
        let bound = allowance * errors[name].max(least * size(name));
        let is_close = error <= bound;
        (!is_close).then(|| format!("{name}, of norm {:.2e}, is off by {error:.2e}, over {bound:.2e}", size(name)))
    };
    exact.keys().filter_map(fault).collect()
}

fn check<N: Network>(name: &str) -> Result<()> {
    let path = format!("{}/networks.safetensors", std::env::var("RANDOM_CASES")?);
    let Record { size, errors } = serde_json::from_str(&checkpoint::metadata(&path)?[name])?;
    let inputs = tensors_under(&path, &format!("{name}.inputs."))?;
    let exact = tensors_under(&path, &format!("{name}.answers."))?;
    let exact: Answers = exact.into_iter().map(|(name, tensor)| (name, values(&tensor))).collect();
    let only_its_weights = LoadOptions::default().strip_prefix(format!("{name}.weights.")).strict(false);
    for (dtype, allowance) in ALLOWANCES {
        let mut network = N::new(size, &mut Parts::seeded(0))?;
        let report = network.load_from(&path, &only_its_weights)?;
        ensure!(report.loaded.len() == network.parameters().len(), "{name}: {report}");
        let ours = answers_in(dtype, network, &inputs).with_context(|| format!("{name} in {dtype:?}"))?;
        ensure!(ours.keys().eq(exact.keys()), "{name} gives {:?}, but PyTorch {:?}", ours.keys(), exact.keys());
        let faults = faults(&ours, &exact, &errors[dtype.as_str()], dtype, allowance);
        ensure!(faults.is_empty(), "{name} in {dtype:?}:\n{}", faults.join("\n"));
    }
    Ok(())
}

#[test]
#[ignore = "needs the file that tests/pytorch/network_cases.py writes; .ci/run runs it"]
fn losses_and_gradients() -> Result<()> {
    let outcomes = [
        check::<ConvNeXt>("ConvNeXt"),
        check::<Experts>("Experts"),
        check::<GraphAttention>("GraphAttention"),
        check::<UNet>("UNet"),
        check::<Policy>("Policy"),
        check::<Dino>("Dino"),
    ];
    let failures = Vec::from_iter(outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}
