//! The options and the enums of names that `options.rs` lacks: their fields, defaults, setters and JSON keys.

use candle_core::Result;
use candle_layers::lora::{LoraOptions, TargetModules};
use candle_layers::loss::{
    BCEOptions, BCEWithLogitsOptions, CrossEntropyOptions, HuberOptions, KLDivOptions, L1Options, MSEOptions,
    NLLOptions, Reduction, SmoothL1Options, Weights,
};
use candle_layers::optim::{
    AdamOptions, AdamWOptions, AnnealStrategy, CosineAnnealingLROptions, CosineAnnealingWarmRestartsOptions,
    ExponentialLROptions, GradScalerOptions, LinearLROptions, MultiStepLROptions, MuonOptions, MuonScaling,
    OneCycleLROptions, PlateauMode, PolynomialLROptions, RMSpropOptions, ReduceLROnPlateauOptions, SGDOptions,
    StepLROptions, ThresholdMode,
};
use candle_layers::{
    Activation, AdaptiveAvgPoolNdOptions, AttentionOptions, AvgPoolNdOptions, BatchNormNdOptions, CausalAlignment,
    ConvNdFuncOptions, ConvNdOptions, ConvTransposeNdFuncOptions, ConvTransposeNdOptions, Dropout2dOptions,
    EmbeddingFuncOptions, EmbeddingOptions, FlattenOptions, GELU, GRUOptions, GroupNormOptions, Init,
    InstanceNormNdOptions, LSTMOptions, MaxPoolNdOptions, MultiheadAttentionOptions, NormFuncOptions, OneOrEach,
    Padding, PaddingMode, PerAxis, ReLU, RotaryEmbeddingFuncOptions, RotaryEmbeddingOptions,
    TransformerDecoderLayerOptions, TransformerEncoderLayerOptions, UnflattenOptions, UpsampleMode, UpsampleOptions,
};
use serde_json::json;

use crate::check::{copyable, reads_as, shareable};

const ZERO: PerAxis<1> = PerAxis([0]);
const ONE: PerAxis<1> = PerAxis([1]);

/// A row is one or more options, then `field: Type = its value there => an argument for its setter`.
macro_rules! fields {
    (@each $start:expr, { $($field:ident: $type:ty = $value:expr => $argument:expr),* }) => {
        let written = json!($start);
        reads_as!(written, $start);
        $({
            let (mut assigned, chained) = ($start, $start.$field($argument));
            let (found, expected): (&$type, $type) = (&assigned.$field, $value);
            assert_eq!(found, &expected);
            assert_ne!(json!(chained)[stringify!($field)], written[stringify!($field)]);
            assigned.$field = chained.$field;
            assert_eq!(assigned, $start.$field($argument));
        })*
    };
    ($has_traits:ident; $($($start:expr),+ => $fields:tt)*) => {$($(
        $has_traits(&$start);
        fields!(@each $start, $fields);
    )+)*};
}

macro_rules! choices {
    ($type:ident: $($variant:ident = $name:literal),*) => {$(
        copyable(&$type::$variant);
        assert_eq!($type::$variant.to_string(), $name);
        assert_eq!($name.parse::<$type>()?, $type::$variant);
        reads_as!($name, $type::$variant);
    )*};
}

pub fn run() -> Result<()> {
    convolutions();
    pools_and_shapes();
    norms();
    sequences();
    losses_and_adapters();
    optimisers();
    schedules();
    enums()
}

fn convolutions() {
    let (plain, transposed) = (|| ConvNdOptions::<1>::new(2, 4, 1), || ConvTransposeNdOptions::<1>::new(2, 4, 1));
    let plain_call = ConvNdFuncOptions::<1>::default();
    let transposed_call = ConvTransposeNdFuncOptions::<1>::default();
    copyable(&(plain_call, transposed_call));
    fields! {
        shareable;
        plain(), transposed() => {
            in_channels: usize = 2 => 3, out_channels: usize = 4 => 5, kernel_size: PerAxis<1> = ONE => [3],
            bias: bool = true => false, padding_mode: PaddingMode = PaddingMode::Zeros => PaddingMode::Reflect,
            init: Option<Init> = None => Init::Ones, bias_init: Option<Init> = None => Init::Zeros
        }
        plain(), transposed(), plain_call, transposed_call => {
            stride: PerAxis<1> = ONE => 2, dilation: PerAxis<1> = ONE => 2, groups: usize = 1 => 2
        }
        plain(), plain_call => { padding: Padding<1> = Padding::Explicit(ZERO) => [1] }
        transposed(), transposed_call => { padding: PerAxis<1> = ZERO => 1, output_padding: PerAxis<1> = ZERO => ONE }
    }
    assert_eq!(*PerAxis::<2>::from(3), [3, 3]);
}

fn pools_and_shapes() {
    fields! {
        copyable;
        MaxPoolNdOptions::<1>::new(1), AvgPoolNdOptions::<1>::new(1) => {
            kernel_size: PerAxis<1> = ONE => 2, stride: Option<PerAxis<1>> = None => 2,
            padding: PerAxis<1> = ZERO => 1, ceil_mode: bool = false => true
        }
        MaxPoolNdOptions::<1>::new(1) => { dilation: PerAxis<1> = ONE => 2, return_indices: bool = false => true }
        AvgPoolNdOptions::<2>::new(1) => {
            count_include_pad: bool = true => false, divisor_override: Option<i64> = None => 3
        }
        AdaptiveAvgPoolNdOptions::<2>::new(1) => {
            output_size: PerAxis<2, Option<usize>> = PerAxis([Some(1); 2]) => [Some(2usize), None]
        }
        FlattenOptions::default() => { start_dim: isize = 1 => 0, end_dim: isize = -1 => 2 }
        Dropout2dOptions::default() => { p: f64 = 0.5 => 0.25, inplace: bool = false => true }
    }
    fields! {
        shareable;
        UnflattenOptions::new(1, [2, -1]) => { dim: isize = 1 => 0, unflattened_size: Vec<isize> = vec![2, -1] => [4] }
        UpsampleOptions::default().size(2) => {
            size: Option<OneOrEach<usize>> = Some(OneOrEach::One(2)) => [2, 3],
            scale_factor: Option<OneOrEach<f64>> = None => 2.0,
            mode: UpsampleMode = UpsampleMode::Nearest => UpsampleMode::Area,
            align_corners: Option<bool> = None => true, recompute_scale_factor: Option<bool> = None => true
        }
    }
    assert_eq!(OneOrEach::<usize>::from([2usize, 3].as_slice()), OneOrEach::Each(vec![2, 3]));
}

fn norms() {
    let (batch, instance) = (BatchNormNdOptions::<2>::new(2), InstanceNormNdOptions::<2>::new(2));
    fields! {
        copyable;
        batch, instance => { num_features: usize = 2 => 3, momentum: Option<f64> = Some(0.1) => None }
        batch => { affine: bool = true => false, track_running_stats: bool = true => false }
        instance => { affine: bool = false => true, track_running_stats: bool = false => true }
        batch, instance, GroupNormOptions::new(2, 4) => { eps: f64 = 1e-5 => 0.5, bias: bool = true => false }
        GroupNormOptions::new(2, 4) => {
            num_groups: usize = 2 => 1, num_channels: usize = 4 => 6, affine: bool = true => false
        }
        NormFuncOptions::default() => {
            training: bool = false => true, momentum: f64 = 0.1 => 0.5, eps: f64 = 1e-5 => 0.5
        }
    }
}

fn sequences() {
    fields! {
        copyable;
        EmbeddingOptions::new(2, 3) => { num_embeddings: usize = 2 => 4, embedding_dim: usize = 3 => 5 }
        EmbeddingOptions::new(2, 3), EmbeddingFuncOptions::default() => {
            padding_idx: Option<i64> = None => -1, max_norm: Option<f64> = None => 1.0, norm_type: f64 = 2.0 => 1.0,
            scale_grad_by_freq: bool = false => true, sparse: bool = false => true
        }
        RotaryEmbeddingOptions::new(2) => {
            dim: usize = 2 => 4, base: f64 = 10_000.0 => 50.0, interleaved: bool = false => true
        }
        RotaryEmbeddingFuncOptions::default() => { interleaved: bool = false => true, offset: usize = 0 => 1 }
        AttentionOptions::default() => {
            dropout_p: f64 = 0.0 => 0.5, is_causal: bool = false => true, scale: Option<f64> = None => 2.0,
            enable_gqa: bool = false => true, sliding_window: Option<usize> = None => 2, seed: Option<u64> = None => 7,
            alignment: CausalAlignment = CausalAlignment::TopLeft => CausalAlignment::BottomRight
        }
        MultiheadAttentionOptions::new(4, 2) => {
            embed_dim: usize = 4 => 6, num_heads: usize = 2 => 1, kdim: Option<usize> = None => 3,
            vdim: Option<usize> = None => 3, add_bias_kv: bool = false => true, add_zero_attn: bool = false => true
        }
        MultiheadAttentionOptions::new(4, 2), LSTMOptions::new(2, 3), GRUOptions::new(2, 3) => {
            dropout: f64 = 0.0 => 0.5, bias: bool = true => false, batch_first: bool = false => true
        }
        LSTMOptions::new(2, 3), GRUOptions::new(2, 3) => {
            input_size: usize = 2 => 4, hidden_size: usize = 3 => 5, num_layers: usize = 1 => 2,
            bidirectional: bool = false => true
        }
        LSTMOptions::new(2, 3) => { proj_size: usize = 0 => 1 }
    }
    fields! {
        shareable;
        TransformerEncoderLayerOptions::new(4, 2), TransformerDecoderLayerOptions::new(4, 2) => {
            d_model: usize = 4 => 6, nhead: usize = 2 => 1, dim_feedforward: usize = 2048 => 8,
            dropout: f64 = 0.1 => 0.5, activation: Activation = ReLU::default().into() => GELU::default(),
            layer_norm_eps: f64 = 1e-5 => 0.5, batch_first: bool = false => true, norm_first: bool = false => true,
            bias: bool = true => false
        }
    }
}

fn losses_and_adapters() {
    fields! {
        shareable;
        BCEOptions::default(), BCEWithLogitsOptions::default(), CrossEntropyOptions::default(), NLLOptions::default()
            => { weight: Option<Weights> = None => [1.0, 2.0] }
        BCEOptions::default(), HuberOptions::default(), KLDivOptions::default(), L1Options::default(),
        MSEOptions::default(), NLLOptions::default(), SmoothL1Options::default()
            => { reduction: Reduction = Reduction::Mean => Reduction::Sum }
        BCEWithLogitsOptions::default() => { pos_weight: Option<Weights> = None => [2.0] }
        HuberOptions::default() => { delta: f64 = 1.0 => 2.0 }
        KLDivOptions::default() => { log_target: bool = false => true }
        NLLOptions::default() => { ignore_index: i64 = -100 => 0 }
        SmoothL1Options::default() => { beta: f64 = 1.0 => 2.0 }
        LoraOptions::new("all-linear") => {
            target_modules: TargetModules = TargetModules::AllLinear => ["q_proj"],
            r: usize = 8 => 4, lora_alpha: f64 = 8.0 => 16.0, lora_dropout: f64 = 0.0 => 0.5,
            use_rslora: bool = false => true, fan_in_fan_out: bool = false => true,
            modules_to_save: Vec<String> = Vec::new() => vec!["head".to_owned()],
            task_type: Option<String> = None => "CAUSAL_LM", base_model_name_or_path: Option<String> = None => "gpt2"
        }
    }
}

fn optimisers() {
    fields! {
        shareable;
        SGDOptions::default(), AdamOptions::default(), AdamWOptions::default(), MuonOptions::default()
            => { lr: f64 = 1e-3 => 0.5, maximize: bool = false => true }
        SGDOptions::default(), AdamOptions::default(), RMSpropOptions::default() => { weight_decay: f64 = 0.0 => 0.5 }
        SGDOptions::default() => {
            momentum: f64 = 0.0 => 0.5, dampening: f64 = 0.0 => 0.5, nesterov: bool = false => true
        }
        AdamOptions::default(), AdamWOptions::default() => {
            betas: [f64; 2] = [0.9, 0.999] => [0.5, 0.5], eps: f64 = 1e-8 => 0.5, amsgrad: bool = false => true
        }
        AdamOptions::default() => { decoupled_weight_decay: bool = false => true }
        AdamWOptions::default() => { weight_decay: f64 = 0.01 => 0.5 }
        RMSpropOptions::default() => {
            lr: f64 = 1e-2 => 0.5, alpha: f64 = 0.99 => 0.5, eps: f64 = 1e-8 => 0.5, momentum: f64 = 0.0 => 0.5,
            centered: bool = false => true, maximize: bool = false => true
        }
        MuonOptions::default() => {
            weight_decay: f64 = 0.1 => 0.5, momentum: f64 = 0.95 => 0.5, nesterov: bool = true => false,
            ns_coefficients: [f64; 3] = [3.4445, -4.775, 2.0315] => [1.0, 0.0, 0.0], ns_steps: usize = 5 => 1,
            eps: f64 = 1e-7 => 0.5, adjust_lr_fn: Option<MuonScaling> = None => MuonScaling::Original
        }
        GradScalerOptions::default() => {
            init_scale: f64 = 65536.0 => 4.0, growth_factor: f64 = 2.0 => 4.0, backoff_factor: f64 = 0.5 => 0.25,
            growth_interval: usize = 2000 => 1, enabled: bool = true => false
        }
    }
}

fn schedules() {
    fields! {
        shareable;
        StepLROptions::new(2) => { step_size: usize = 2 => 3, gamma: f64 = 0.1 => 0.5 }
        MultiStepLROptions::new([2]) => { milestones: Vec<usize> = vec![2] => [3, 4], gamma: f64 = 0.1 => 0.5 }
        ExponentialLROptions::new(0.5) => { gamma: f64 = 0.5 => 0.25 }
        LinearLROptions::default() => {
            start_factor: f64 = 1.0 / 3.0 => 0.5, end_factor: f64 = 1.0 => 0.5, total_iters: usize = 5 => 2
        }
        PolynomialLROptions::default() => { total_iters: usize = 5 => 2, power: f64 = 1.0 => 2.0 }
        CosineAnnealingLROptions::new(2) => { T_max: usize = 2 => 3, eta_min: f64 = 0.0 => 0.5 }
        CosineAnnealingWarmRestartsOptions::new(2) => {
            T_0: usize = 2 => 3, T_mult: usize = 1 => 2, eta_min: f64 = 0.0 => 0.5
        }
        OneCycleLROptions::default().total_steps(8) => {
            max_lr: Option<f64> = None => 0.5, total_steps: Option<usize> = Some(8) => 9,
            epochs: Option<usize> = None => 2, steps_per_epoch: Option<usize> = None => 4,
            pct_start: f64 = 0.3 => 0.5, div_factor: f64 = 25.0 => 2.0, final_div_factor: f64 = 1e4 => 2.0,
            anneal_strategy: AnnealStrategy = AnnealStrategy::Cos => AnnealStrategy::Linear,
            three_phase: bool = false => true
        }
        ReduceLROnPlateauOptions::default() => {
            mode: PlateauMode = PlateauMode::Min => PlateauMode::Max, factor: f64 = 0.1 => 0.5,
            threshold_mode: ThresholdMode = ThresholdMode::Rel => ThresholdMode::Abs, threshold: f64 = 1e-4 => 0.5,
            patience: usize = 10 => 1, cooldown: usize = 0 => 1, min_lr: f64 = 0.0 => 0.5, eps: f64 = 1e-8 => 0.5
        }
    }
}

fn enums() -> Result<()> {
    choices!(AnnealStrategy: Cos = "cos", Linear = "linear");
    choices!(CausalAlignment: TopLeft = "top_left", BottomRight = "bottom_right");
    choices!(MuonScaling: Original = "original", MatchRmsAdamW = "match_rms_adamw");
    choices!(MuonScaling: SpectralUnclamped = "spectral_unclamped");
    choices!(PaddingMode: Zeros = "zeros", Reflect = "reflect", Replicate = "replicate", Circular = "circular");
    choices!(PlateauMode: Min = "min", Max = "max");
    choices!(Reduction: BatchMean = "batchmean");
    choices!(ThresholdMode: Rel = "rel", Abs = "abs");
    choices!(UpsampleMode: Nearest = "nearest", NearestExact = "nearest-exact", Area = "area", Linear = "linear");
    choices!(UpsampleMode: Bilinear = "bilinear", Bicubic = "bicubic", Trilinear = "trilinear");
    Ok(())
}
