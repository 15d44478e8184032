//! Convolutions of small integers, whose sums are exact in any order, against the definition.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::testing::gpu::plan::Dialect;
use candle_layers::testing::*;

use super::CPU;
use super::waits::on_a_quick_gpu;
use crate::common::{random, values, vector};

fn integers(dims: Vec<usize>, seed: u64) -> Result<Tensor> {
    Ok((random(dims, seed) * 2.0)?.round()?)
}

/// `[batch, in_channels, out_channels, groups]`, and `[input, kernel, stride, dilation, padding]` for two axes.
fn shape([batch, in_channels, out_channels, groups]: [usize; 4], axes: [[usize; 5]; 2]) -> ConvShape {
    let slides = axes.map(|[input, kernel, stride, dilation, padding]| {
        let output = (input + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
        Slide { input, output, kernel, stride, dilation, padding }
    });
    ConvShape { name: "conv", batch, in_channels, out_channels, groups, slides: slides.into() }
}

/// Of the input, the weight and the output: each from the other two, term by term.
fn exact(shape: &ConvShape, tensors: &[Tensor; 3]) -> [Vec<f64>; 3] {
    let [input, weight, output] = tensors.each_ref().map(values);
    let mut sums = [&input, &weight, &output].map(|values| vec![0.0; values.len()]);
    let [rows, columns] = [shape.slides[0], shape.slides[1]];
    let [inputs, outputs] = shape.channels_in_a_group(Direction::ToOutput);
    let met = |slide: Slide, place: usize, tap: usize| {
        (place * slide.stride + tap * slide.dilation).checked_sub(slide.padding).filter(|&place| place < slide.input)
    };
    for in_output in 0..output.len() {
        let [sample, channel, row, column] =
            unravel(in_output, [shape.batch, shape.out_channels, rows.output, columns.output]);
        for tap in 0..shape.kernel_taps() {
            let Some((row, column)) =
                met(rows, row, tap / columns.kernel).zip(met(columns, column, tap % columns.kernel))
            else {
                continue;
            };
            for source in 0..inputs {
                let plane = sample * shape.in_channels + channel / outputs * inputs + source;
                let in_input = (plane * rows.input + row) * columns.input + column;
                let in_weight = (channel * inputs + source) * shape.kernel_taps() + tap;
                sums[0][in_input] += weight[in_weight] * output[in_output];
                sums[1][in_weight] += input[in_input] * output[in_output];
                sums[2][in_output] += input[in_input] * weight[in_weight];
            }
        }
    }
    sums
}

fn computed(shape: &ConvShape, tensors: &[Tensor; 3], dtype: DType) -> Result<[Vec<f64>; 3]> {
    let [input, weight, output] = tensors.each_ref().map(|tensor| tensor.to_dtype(dtype).unwrap());
    let results = [
        convolve(shape, Direction::ToInput, &output, &weight, None)?,
        correlate(shape, &input, &output)?,
        convolve(shape, Direction::ToOutput, &input, &weight, None)?,
    ];
    Ok(results.map(|result| values(&result.into_tensor())))
}

#[test]
fn every_method_is_exact_across_the_edges_of_its_pieces() -> Result<()> {
    let unit = [1, 1, 1, 1, 0];
    let shapes = [
        // Blocks within a line, of lines, and of samples.
        shape([2, 2, 3, 1], [unit, [1000, 3, 1, 2, 1]]),
        shape([3, 3, 5, 1], [[47, 3, 1, 1, 1], [31, 3, 2, 1, 1]]),
        shape([41, 2, 2, 1], [[5, 2, 1, 1, 1], [5, 2, 1, 1, 0]]),
        // Strips, steps, and pixels with gaps between them.
        shape([1, 128, 67, 1], [[3, 3, 1, 1, 1], [4, 2, 1, 1, 1]]),
        shape([2, 34, 70, 2], [[4, 1, 2, 1, 0], [3, 1, 1, 1, 0]]),
        // Phases with no taps, and with taps far apart. Blocks that lie wholly in the padding.
        shape([2, 3, 2, 1], [[9, 2, 3, 1, 0], [17, 4, 4, 6, 2]]),
        shape([1, 2, 2, 1], [[2, 1, 1, 1, 3], [2, 2, 1, 1, 500]]),
        // Several blocks of gathered patches.
        shape([3, 20, 1, 1], [[40, 5, 1, 1, 2], [30, 5, 1, 1, 2]]),
        // Several groups in a strip: with lanes and strips left over, strided, and with no padding.
        shape([3, 44, 33, 11], [[9, 3, 1, 1, 1], [8, 3, 2, 1, 1]]),
        shape([1, 40, 40, 5], [[24, 1, 1, 1, 0], [23, 2, 1, 2, 0]]),
        // Small groups whose taps are too far apart for that.
        shape([1, 16, 16, 2], [[3, 3, 1, 300, 300], [3, 3, 1, 300, 300]]),
        // Sources in the lanes, toward the output and toward the input.
        shape([2, 64, 3, 1], [[23, 3, 1, 1, 1], [22, 2, 1, 1, 0]]),
        shape([2, 4, 64, 2], [[7, 4, 2, 1, 1], [6, 1, 3, 1, 0]]),
        // Pairs of bf16: of an odd number of samples, and in several tasks.
        shape([3, 20, 36, 2], [[30, 3, 1, 1, 1], [29, 2, 2, 1, 1]]),
        // Depthwise: several tasks, leftover channels, and sums longer than a block.
        shape([2, 35, 35, 35], [[20, 3, 2, 1, 1], [9, 3, 1, 1, 1]]),
        shape([2, 2, 6, 2], [unit, [700, 300, 1, 1, 0]]),
        shape([2, 12, 4, 4], [[7, 2, 2, 1, 1], [6, 3, 2, 1, 0]]),
    ];
    for (index, shape) in shapes.iter().enumerate() {
        let dims = [shape.input_dims(), shape.weight_dims(), shape.output_dims()];
        let tensors = dims.map(|dims| integers(dims, index as u64).unwrap());
        let expected = exact(shape, &tensors);
        let rounded = expected.each_ref().map(|sums| values(&vector(sums, CPU, DType::BF16)));
        for (name, set) in InstructionSet::available() {
            assert!(set.force(|| computed(shape, &tensors, DType::F32))? == expected, "shape {index}, {name}");
            assert!(set.force(|| computed(shape, &tensors, DType::BF16))? == rounded, "shape {index}, {name}, bf16");
        }
        assert!(computed(shape, &tensors, DType::F64)? == expected, "shape {index}, f64");
        assert!(
            on_a_quick_gpu(Dialect::Cuda, || computed(shape, &tensors, DType::F32))? == expected,
            "shape {index}, a GPU"
        );
    }
    Ok(())
}

/// Groups that share a vector must not reach each other, not even through a factor of zero.
#[test]
fn a_nan_stays_in_its_group() -> Result<()> {
    let shape = shape([2, 24, 24, 6], [[5, 3, 1, 1, 1], [5, 3, 1, 1, 1]]);
    let of_channels = Vec::from_iter((0..24).map(|channel| if channel == 9 { f64::NAN } else { 0.0 }));
    let nans = vector(&of_channels, CPU, DType::F32).reshape((24, 1, 1))?;
    let images = integers(shape.input_dims(), 0)?.broadcast_add(&nans)?;
    let tensors = [images.clone(), integers(shape.weight_dims(), 1)?, images];
    let are_nan = |sums: [Vec<f64>; 3]| sums.map(|sums| Vec::from_iter(sums.into_iter().map(f64::is_nan)));
    let [by_input, _, output] = are_nan(exact(&shape, &tensors));
    for (name, set) in InstructionSet::available() {
        let actual = are_nan(set.force(|| computed(&shape, &tensors, DType::F32))?);
        assert!(actual[0] == by_input && actual[2] == output, "{name}");
        let of_other_groups = actual[1].chunks(4 * 4 * 9).enumerate().filter(|(group, _)| *group != 2);
        assert!(!of_other_groups.flat_map(|(_, weights)| weights).any(|&is_nan| is_nan), "{name}");
    }
    Ok(())
}
