//! No result depends on a tensor's layout, its size or an element's position.

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor, Var};
use candle_layers::*;

use crate::CPU;
use crate::common::bounds::Check;
use crate::common::table::{ELEMENTWISE, all_ops};
use crate::common::*;

#[test]
fn every_layout_gives_the_contiguous_result() -> Result<()> {
    for (device, dtype) in targets() {
        for op in all_ops() {
            for layout in LAYOUTS {
                let trial = Trial::new([4, 5, 22], dtype, layout);
                let actual = Check::of_trial(&op, trial).run(&device)?;
                let compacted = Trial { compacted: true, ..trial };
                // A matrix library picks its order of summation by the strides.
                if device.is_cpu() && !op.name.contains("linear") && !op.name.contains("matmul") {
                    assert_eq!(actual, compacted.run(&op, CPU)?, "{}, {trial:?}", op.name);
                }
                Check::of_trial(&op, compacted).flushing(device.is_metal()).compare(&actual)?;
            }
        }
    }
    Ok(())
}

/// Seeded shapes, up to several tiles and past the size at which threads are used.
#[test]
fn large_tensors_in_any_layout_give_the_contiguous_result() -> Result<()> {
    let names = ["\"silu\"", "rrelu, t", "\"softmin\"", "\"glu\"", "prelu", "layer_norm", "smoothed", "swiglu pair"];
    let mut generator = Generator::new(0);
    for (device, dtype) in targets() {
        for op in all_ops().iter().filter(|op| names.iter().any(|name| op.name.contains(name))) {
            let mut pick = |count: usize| generator.permutation(count as u32)[0] as usize;
            let shape =
                [[2, 70 + pick(20), 260 + 2 * pick(20)], [2, 3, 8300 + 2 * pick(50)], [40 + 2 * pick(9), 150, 6]]
                    [pick(3)];
            let trial = Trial::new(shape, dtype, LAYOUTS[1 + pick(5)]);
            let actual = Check::of_trial(op, trial).run(&device)?;
            Check::of_trial(op, Trial { compacted: true, ..trial }).flushing(device.is_metal()).compare(&actual)?;
        }
    }
    Ok(())
}

/// Several bands of columns, and several patches of a half type, with rows and columns left over.
#[test]
fn a_softmax_down_columns_is_that_along_the_rows_of_the_transpose() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let [x, grad] = [0, 1].map(|seed| random((147, 301), seed).to_dtype(dtype).unwrap());
        let along = |dim| move |x: &[Tensor]| softmax(&x[0], SoftmaxOptions::default().dim(dim));
        let of_columns = through_autograd(along(0), std::slice::from_ref(&x), &grad)?;
        let of_rows = through_autograd(along(1), &[x.t()?.contiguous()?], &grad.t()?.contiguous()?)?;
        for (of_columns, of_rows) in of_columns.iter().zip(of_rows) {
            assert_eq!(values(of_columns), values(&of_rows.t()?), "{dtype:?}");
        }
    }
    Ok(())
}

#[test]
fn an_element_gives_the_same_result_at_any_position() -> Result<()> {
    for (device, dtype) in targets() {
        let x = place(&(random(70_001, 0) * 3.0)?, &device, dtype);
        for layer in ["mish", "gelu"].map(|name| name.parse::<Activation>()) {
            let layer = layer?;
            let whole = values(&layer.forward(&x)?);
            for (start, length) in [(0, 1), (1, 31), (5, 33), (8190, 5), (69_990, 11), (3, 2100)] {
                assert_eq!(values(&layer.forward(&x.narrow(0, start, length)?)?), whole[start..start + length]);
            }
        }
    }
    Ok(())
}

/// The pool's size is fixed for a process, so the test runs itself again.
#[test]
fn no_result_depends_on_the_thread_count() -> Result<()> {
    const NAME: &str = "layouts::no_result_depends_on_the_thread_count";
    if let Ok(path) = std::env::var("RESULTS_PATH") {
        let names = [
            "rrelu, training",
            "layer_norm",
            "prelu",
            "cross_entropy",
            "bce",
            "conv1d",
            "conv1d, depthwise",
            "max_pool1d",
            "avg_pool1d",
            "batch_norm",
            "group_norm",
            "fuse",
            "sum",
            "index_add",
            "cumsum",
            "matmul, stacks",
        ];
        let ops = all_ops().into_iter().filter(|op| names.contains(&op.name));
        let results: Result<Vec<_>> =
            ops.map(|op| Trial::new([9, 40, 130], DType::F32, Layout::Contiguous).run(&op, CPU)).collect();
        let mut results = results?;
        for (rows, inputs, outputs) in [(128, 784, 64), (33, 1300, 10), (1, 900, 1031), (1500, 700, 1), (1030, 50, 49)]
        {
            let tensors = [random((rows, inputs), 0), random((outputs, inputs), 1), random(outputs, 2)];
            let linear = |x: &[Tensor]| Linear::new(x[1].clone(), Some(x[2].clone())).forward_t(&x[0], false);
            results.push(through_autograd(linear, &tensors, &random((rows, outputs), 3))?.iter().map(values).collect());
        }
        for dtype in [DType::F32, DType::F64] {
            let strided = ConvTranspose2dFuncOptions::default().stride(2);
            let grow = |x: &[Tensor]| functional::conv_transpose2d(&x[0], &x[1], None, strided);
            let [x, weight, grad] = [[5, 24, 20, 20], [24, 70, 3, 3], [5, 70, 41, 41]]
                .map(|dims| random(&dims, 4).to_dtype(dtype).unwrap());
            results.push(through_autograd(grow, &[x, weight], &grad)?.iter().map(values).collect());
        }
        // Small groups, few outputs, and pairs of bf16.
        for (inputs, outputs, groups, dtype) in
            [(48, 48, 12, DType::F32), (64, 3, 1, DType::F32), (24, 70, 1, DType::BF16)]
        {
            let options = Conv2dFuncOptions::default().padding(1).groups(groups);
            let convolve = |x: &[Tensor]| functional::conv2d(&x[0], &x[1], None, options);
            let [x, weight, grad] = [[3, inputs, 24, 24], [outputs, inputs / groups, 3, 3], [3, outputs, 24, 24]]
                .map(|dims| random(&dims, 5).to_dtype(dtype).unwrap());
            results.push(through_autograd(convolve, &[x, weight], &grad)?.iter().map(values).collect());
        }
        let options = AttentionOptions::default().is_causal(true).enable_gqa(true).dropout_p(0.1).seed(1);
        let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[1], &x[2], None, options);
        let [query, key, value, grad] = [4, 2, 2, 4].map(|heads| random((heads, 600, 8), heads as u64));
        results.push(through_autograd(attend, &[query, key, value], &grad)?.iter().map(values).collect());
        return Ok(std::fs::write(path, format!("{results:?}"))?);
    }
    let file = tempfile::NamedTempFile::new()?;
    let with_threads = |count: &str| -> Result<Vec<u8>> {
        let mut test = std::process::Command::new(std::env::current_exe()?);
        assert!(
            test.args(["--exact", NAME])
                .env("CANDLE_NUM_THREADS", count)
                .env("RESULTS_PATH", file.path())
                .output()?
                .status
                .success()
        );
        Ok(std::fs::read(file.path())?)
    };
    let alone = with_threads("1")?;
    assert!(!alone.is_empty() && alone == with_threads("3")?);
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_work() -> Result<()> {
    for (device, dtype) in targets() {
        for row in ELEMENTWISE {
            let x = vector(&[-0.75], &device, dtype);
            let y = row.activation().forward_t(&x.reshape(())?, false)?;
            assert_eq!((y.rank(), values(&y)), (0, values(&row.activation().forward_t(&x, false)?)));
        }
    }
    // candle itself can't fill, cast or download an empty tensor on a GPU, so this asks it for none of that.
    let is_zero = |tensor: &Tensor| tensor.elem_count() == 0 || values(tensor).iter().all(|&value| value == 0.0);
    for device in devices() {
        for op in all_ops().iter().filter(|op| device.is_cpu() || !op.name.contains("cross_entropy")) {
            for shape in [[0, 3, 4], [2, 3, 0]] {
                // As in PyTorch, a window needs something to slide over.
                if shape[2] == 0 && op.name.contains("1d") {
                    continue;
                }
                let inputs = op
                    .inputs
                    .iter()
                    .map(|input| Ok(Var::zeros(input.shape(&shape), DType::F32, &device)?.into_inner()));
                let inputs: Vec<Tensor> = inputs.collect::<Result<_>>()?;
                let (output, backward) = candle_layers::testing::isolate_backward(|| (op.run)(&inputs))?;
                assert!(is_zero(&output), "{}", op.name);
                for (input, gradient) in inputs.iter().zip(backward(&output.zeros_like()?)?) {
                    assert!(
                        gradient.is_some_and(|gradient| gradient.dims() == input.dims() && is_zero(&gradient)),
                        "{}",
                        op.name
                    );
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_permuted_input_gets_the_gradient_of_its_own_elements() -> Result<()> {
    for device in devices() {
        let (x, upstream) = (random((1, 7, 4, 3), 0), random((1, 3, 7, 4), 1));
        let run = |x: &[Tensor]| relu(&x[0].permute((0, 3, 1, 2))?, ReLUOptions::default());
        let gradient = &through_autograd(run, &[x.to_device(&device)?], &upstream.to_device(&device)?)?[1];
        assert_eq!(values(gradient), values(&(x.gt(0.0)?.to_dtype(DType::F32)? * upstream.permute((0, 2, 3, 1))?)?));
    }
    Ok(())
}

#[test]
fn an_in_place_op_gives_one_answer_in_training_and_in_inference() -> Result<()> {
    let names = "relu relu6 leaky_relu rrelu hardtanh hardsigmoid hardswish elu selu celu silu mish dropout dropout2d";
    let layer = Linear::new(Var::new(&[[-2f32], [7.0]], CPU)?.into_inner(), None);
    let x = Tensor::ones((1, 1), DType::F32, CPU)?;
    for name in names.split(' ') {
        let config: ModelConfig =
            serde_json::from_value(serde_json::json!({"layers": [{"type": name, "inplace": true}]}))?;
        let residual = |layer: &Linear| {
            let hidden = layer.forward_t(&x, false)?;
            let changed = config.build(DType::F32, CPU, &mut Generator::new(0))?.forward(&hidden)?;
            assert_eq!(values(&hidden), [-2.0, 7.0], "{name}");
            changed + hidden
        };
        let training = values(&residual(&layer)?);
        assert_eq!(values(&autograd::no_grad(|| residual(&layer))?), training, "{name}");
        assert_eq!(values(&residual(&layer.inference_copy()?)?), training, "{name}");
    }
    Ok(())
}

#[test]
fn an_in_place_op_leaves_the_input_that_a_layer_has_saved() -> Result<()> {
    let layer = Linear::new(Var::new(&[[1f32, 1.0]], CPU)?.into_inner(), None);
    let x = Tensor::new(&[[-1f32, 2.0]], CPU)?;
    let y = layer.forward_t(&x, false)?;
    assert_eq!(values(&relu(&x, ReLUOptions::default().inplace(true))?), [0.0, 2.0]);
    assert_eq!(values(y.backward()?.get(layer.weight()).unwrap()), [-1.0, 2.0]);
    Ok(())
}
