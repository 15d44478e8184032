//! Every call gives candle-nn's output, and has the gradient of that output.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor, Var};
use candle_layers::nn::{self, VarBuilder, VarMap, moe, ops};
use candle_layers::{Generator, Init, Layer, autograd::no_grad, check_gradients, functional as f};

use super::{ours, theirs};
use crate::CPU;
use crate::common::{check_close, epsilon, largest, message, random, values};

/// Random variables, of the names and shapes that `call` asks for.
fn variables(call: &ours::calls::Call, dtype: DType) -> Result<VarMap> {
    let variables = VarMap::new();
    call.1(VarBuilder::from_varmap(&variables, dtype, CPU))?;
    let mut generator = Generator::new(3);
    for parameter in variables.parameters() {
        Init::Normal(Default::default()).fill(&parameter, &mut generator)?;
    }
    Ok(variables)
}

fn copies(variables: &VarMap, dtype: DType) -> Result<VarBuilder<'static>> {
    let mut tensors = HashMap::new();
    for (name, tensor) in variables.named_parameters().into_iter().chain(variables.named_buffers()) {
        tensors.insert(name, tensor.detach().copy()?);
    }
    Ok(VarBuilder::from_tensors(tensors, dtype, CPU))
}

fn check_same(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    ensure!((actual.dims(), actual.dtype()) == (expected.dims(), expected.dtype()), "{actual:?} is not {expected:?}");
    ensure!(actual.is_contiguous() || !expected.is_contiguous(), "it is not contiguous");
    let expected = values(expected);
    check_close(&values(actual), &expected, 0.0, tolerance * largest(&expected))
}

fn for_each_call(check: impl Fn(&ours::calls::Call, &theirs::calls::Call) -> Result<()>) {
    let pairs = ours::calls::all().into_iter().zip(theirs::calls::all());
    let failures = pairs.filter_map(|(ours, theirs)| check(&ours, &theirs).context(ours.0).err());
    let failures = Vec::from_iter(failures.map(|failure| format!("{failure:#}")));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn outputs_are_those_of_candle_nn_whether_or_not_a_graph_is_built() {
    for_each_call(|call, theirs| {
        let variables = variables(call, DType::F32)?;
        let expected = theirs.1(copies(&variables, DType::F32)?).context("candle-nn")?;
        check_same(&call.1(copies(&variables, DType::F32)?)?, &expected, 1e-5).context("frozen")?;
        let builder = VarBuilder::from_varmap(&variables, DType::F32, CPU);
        check_same(&no_grad(|| call.1(builder.clone()))?, &expected, 1e-5).context("under no_grad")?;
        check_same(&call.1(builder)?, &expected, 1e-5).context("tracked")
    });
}

#[test]
fn half_precision_outputs_have_the_dtype_of_candle_nn() {
    // candle-nn refuses these in f16.
    let is_refused = |name: &str| name == "selu" || name.starts_with("batch_norm, train true");
    for_each_call(|call, theirs| {
        let variables = variables(call, DType::F16)?;
        let actual = call.1(copies(&variables, DType::F16)?)?;
        if is_refused(&call.0) {
            ensure!(actual.dtype() == DType::F16);
            return Ok(());
        }
        check_same(
            &actual,
            &theirs.1(copies(&variables, DType::F16)?).context("candle-nn")?,
            16.0 * epsilon(DType::F16),
        )
    });
}

#[test]
fn gradients_agree_with_finite_differences() {
    for_each_call(|call, _| {
        let variables = variables(call, DType::F64)?;
        let report = check_gradients(&variables, || {
            let y = call.1(VarBuilder::from_varmap(&variables, DType::F64, CPU))?;
            f::sum_all(&f::mul(&y, &random(y.shape(), 5).to_dtype(y.dtype())?)?)
        })?;
        ensure!(report.right.len() == variables.parameters().len(), "{report}");
        Ok(())
    });
}

#[test]
fn running_statistics_move_as_those_of_candle_nn() -> Result<()> {
    let batch = random((5, 4), 0);
    check_same(&ours::calls::running_statistics(&batch)?, &theirs::calls::running_statistics(&batch)?, 1e-6)
}

/// candle-nn has it only on Metal, so the answer is its documented formula.
#[test]
fn sdpa_caps_then_masks_and_puts_the_last_query_at_the_last_key() -> Result<()> {
    let [q, k, v] = [(4, 2), (2, 3), (2, 3)].map(|(heads, length)| random((2, heads, length, 8), heads as u64));
    let v = v.cos()?;
    let mask = random((2, 4, 2, 3), 9);
    let for_each_head = |x: &Tensor| x.index_select(&Tensor::new(&[0u32, 0, 1, 1], CPU)?, 1);
    let scores = (q.matmul(&for_each_head(&k)?.t()?)? * 0.3)?;
    let future = Tensor::new(&[[0., 0., f32::NEG_INFINITY], [0., 0., 0.]], CPU)?;
    let attend = |scores: Tensor| candle_nn::ops::softmax(&scores, 3)?.matmul(&for_each_head(&v)?);

    check_same(&ops::sdpa(&q, &k, &v, None, false, 0.3, 1.0)?, &attend(scores.clone())?, 1e-5)?;
    let capped = ((scores / 2.0)?.tanh()? * 2.0)?;
    let expected = attend((capped + &mask)?.broadcast_add(&future)?)?;
    check_same(&ops::sdpa(&q, &k, &v, Some(&mask), true, 0.3, 2.0)?, &expected, 1e-5)
}

#[test]
fn dropout_scales_what_it_keeps_and_its_gradient_alike() -> Result<()> {
    let x = Var::ones(4000, DType::F32, CPU)?;
    let y = ops::dropout(&x, 0.75)?;
    let kept = values(&y).into_iter().filter(|&value| value == 4.0).count();
    assert!((800..1200).contains(&kept) && values(&y).iter().sum::<f64>() == 4.0 * kept as f64);
    assert_eq!(values(y.backward()?.get(&x).context("no gradient")?), values(&y));
    assert!(message(ops::dropout(&x, 1.0)).contains("drop_p must be at least 0 and less than 1, but is 1"));
    Ok(())
}

#[test]
fn a_kernel_with_no_backward_pass_refuses_a_tracked_input() -> Result<()> {
    let tracked = Var::ones((2, 2), DType::F32, CPU)?;
    let ids = Tensor::new(&[0u32, 1], CPU)?;
    let run = || moe::moe_gemm(&tracked.detach(), &tracked, &None, &ids, &ids, 1, false);
    assert!(message(run()).contains("has no backward pass"));
    assert!(!message(no_grad(run)).contains("has no backward pass"));
    Ok(())
}

#[test]
fn a_group_norm_follows_a_weight_that_it_has_flattened() -> Result<()> {
    let weight = Var::ones((2, 1), DType::F32, CPU)?;
    let norm = nn::GroupNorm::new(weight.as_tensor().clone(), weight.zeros_like()?, 2, 1, 1e-5)?;
    weight.set(&weight.zeros_like()?)?;
    assert_eq!(values(&random((1, 2, 2), 0).apply(&norm)?), [0.0; 4]);
    Ok(())
}

#[test]
fn bad_sizes_are_errors() {
    let x = random((1, 4, 2, 2), 0);
    assert!(message(ops::sdpa(&x, &x, &x, Some(&x.ge(0.0).unwrap()), false, 1.0, 1.0)).contains("an attention mask"));
    assert!(message(ops::pixel_shuffle(&x, 0)).contains("upscale_factor"));
    assert!(message(ops::pixel_unshuffle(&x, 3)).contains("not a multiple of 3"));
    assert!(message(nn::rotary_emb::rope(&x, &x, &x)).contains("doesn't fit"));
    let config = nn::Conv1dConfig { groups: 0, ..Default::default() };
    assert!(message(nn::conv1d(2, 2, 1, config, VarBuilder::zeros(DType::F32, CPU))).contains("groups"));
    let table = nn::Embedding::new(random((3, 2), 0), 2);
    assert!(message(Tensor::new(&[u32::MAX, 3], CPU).unwrap().apply(&table)).contains("id 3 (at position 1)"));
}
