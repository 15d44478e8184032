//! The tensor functions as methods. `candle_methods` has those of candle's other methods.

use std::ops::{Add, Deref, Div, Mul, Neg, Sub};

use candle_core::op::CmpOp;
use candle_core::shape::{Dim, Dims, ShapeWithOneHole};
use candle_core::{DType, Module, ModuleT, Result, Shape, Tensor, bail};

use crate::activation::{self, GELUApproximation, GELUOptions, LogSoftmaxOptions, SoftmaxOptions};
use crate::autograd::Detach;
use crate::ops::{self, Argument, Operand, PadMode};

/// Starts a [`Chain`].
pub trait Chainable {
    /// This tensor, with this crate's functions as its methods.
    fn chain(&self) -> Chain;
}

impl Chainable for Tensor {
    fn chain(&self) -> Chain {
        Chain(self.clone())
    }
}

/// A tensor whose methods and operators are this crate's functions, in place of candle's.
///
/// It dereferences to its `Tensor`, so a layer or a function takes `&chain`. Any method that it lacks, such as `dims`
/// or `slice_assign`, is candle's, and gives no `Chain`.
///
/// ```
/// # use candle_core::{D, Device, Result, Tensor};
/// use candle_layers::functional::Chainable;
///
/// fn rms_norm(x: &Tensor) -> Result<Tensor> {
///     let mean_square = x.chain().sqr()?.mean_keepdim(D::Minus1)?;
///     Ok((mean_square + 1e-12)?.rsqrt()?.mul(x)?.into_tensor())
/// }
/// # assert_eq!(rms_norm(&Tensor::new(&[2f32, -2.0], &Device::Cpu)?)?.to_vec1::<f32>()?, [1.0, -1.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Chain(pub(super) Tensor);

/// Each row is a method, and the function that it calls if that has another name.
macro_rules! methods {
    ($($method:ident($($argument:ident: $type:ty),*) $(= $function:ident)?;)*) => {$(
        methods!(@one $method($($argument: $type),*) $($function)? $method);
    )*};
    (@one $method:ident($($argument:ident: $type:ty),*) $function:ident $($unused:ident)?) => {
        #[doc = concat!("See [`", stringify!($function), "`](fn@ops::", stringify!($function), ").")]
        pub fn $method(&self, $($argument: $type),*) -> Result<Self> {
            ops::$function(self, $($argument),*).map(Self)
        }
    };
}

macro_rules! comparisons {
    ($($method:ident = $op:ident, $sign:literal;)*) => {$(
        #[doc = concat!("A mask in u8 of where `self ", $sign, " other`, which broadcasts.")]
        pub fn $method(&self, other: impl Operand) -> Result<Self> {
            ops::compare(self, other.argument(), CmpOp::$op).map(Self)
        }
    )*};
}

impl Chain {
    /// Ends the chain.
    pub fn into_tensor(self) -> Tensor {
        self.0
    }

    /// The same values, untracked.
    #[must_use]
    pub fn detach(&self) -> Self {
        Self(self.0.detach())
    }

    /// The output of `module`.
    pub fn apply(&self, module: &impl Module) -> Result<Self> {
        module.forward(self).map(Self)
    }

    /// The output of `module`, with a train flag.
    pub fn apply_t(&self, module: &impl ModuleT, train: bool) -> Result<Self> {
        module.forward_t(self, train).map(Self)
    }

    methods! {
        neg(); abs(); sqr(); sqrt(); rsqrt(); recip(); exp(); expm1(); log(); log1p(); sin(); cos(); erf();
        powf(exponent: f64);
        affine(mul: f64, add: f64);
        to_dtype(dtype: DType);
        contiguous();

        add(other: impl Operand); sub(other: impl Operand); mul(other: impl Operand); div(other: impl Operand);
        pow(exponent: impl Operand);
        maximum(other: impl Operand); minimum(other: impl Operand);
        clamp(low: impl Operand, high: impl Operand);
        where_cond(on_true: impl Operand, on_false: impl Operand);
        masked_fill(mask: &Tensor, value: impl Operand);
        tril(diagonal: isize); triu(diagonal: isize);
        linear(weight: &Tensor, bias: Option<&Tensor>);

        sum(dims: impl Dims); sum_keepdim(dims: impl Dims); sum_all();
        mean(dims: impl Dims); mean_keepdim(dims: impl Dims); mean_all();
        max(dims: impl Dims); max_keepdim(dims: impl Dims); max_all();
        min(dims: impl Dims); min_keepdim(dims: impl Dims); min_all();
        var(dims: impl Dims); var_keepdim(dims: impl Dims);
        log_sum_exp(dims: impl Dims);
        cumsum(dim: impl Dim);
        norm(); vector_norm(ord: f64, dims: impl Dims); vector_norm_keepdim(ord: f64, dims: impl Dims);
        normalize(dim: impl Dim);
        cosine_similarity(other: &Tensor, dim: impl Dim);

        gather(ids: &Tensor, dim: impl Dim);
        index_select(ids: &Tensor, dim: impl Dim);
        scatter(ids: &Tensor, source: &Tensor, dim: impl Dim);
        scatter_add(ids: &Tensor, source: &Tensor, dim: impl Dim);
        index_add(ids: &Tensor, source: &Tensor, dim: impl Dim);
        one_hot(classes: usize, dtype: DType);

        reshape(shape: impl ShapeWithOneHole);
        flatten_all(); flatten_from(dim: impl Dim); flatten_to(dim: impl Dim);
        t(); transpose(first: impl Dim, second: impl Dim); permute(dims: impl Dims);
        narrow(dim: impl Dim, start: usize, length: usize);
        squeeze(dim: impl Dim); unsqueeze(dim: impl Dim);
        expand(shape: impl Into<Shape>); repeat(counts: impl Into<Shape>);
        flip(dims: &[usize]); roll(shift: i32, dim: impl Dim);
        unfold(dim: impl Dim, size: usize, step: usize);
        pad(amounts: &[isize], mode: PadMode);

        // Without these, code that was written for candle would leave the chain.
        broadcast_add(other: impl Operand) = add; broadcast_sub(other: impl Operand) = sub;
        broadcast_mul(other: impl Operand) = mul; broadcast_div(other: impl Operand) = div;
        broadcast_maximum(other: impl Operand) = maximum; broadcast_minimum(other: impl Operand) = minimum;
        broadcast_pow(exponent: impl Operand) = pow;
        broadcast_as(shape: impl Into<Shape>) = expand;
    }

    comparisons! {
        eq = Eq, "=";
        ne = Ne, "≠";
        lt = Lt, "<";
        le = Le, "≤";
        gt = Gt, ">";
        ge = Ge, "≥";
    }

    /// See [`matmul`](crate::functional::matmul). `other` is any operand but a number.
    pub fn matmul(&self, other: impl Operand) -> Result<Self> {
        let Some(other) = other.argument().tensor() else { bail!("matmul: to multiply by a number, use `mul`") };
        ops::matmul(self, other).map(Self)
    }

    /// The same as [`matmul`](Self::matmul).
    pub fn broadcast_matmul(&self, other: impl Operand) -> Result<Self> {
        self.matmul(other)
    }

    /// See [`sort_last_dim`](crate::functional::sort_last_dim).
    pub fn sort_last_dim(&self, asc: bool) -> Result<(Self, Self)> {
        ops::sort_last_dim(self, asc).map(|(values, ids)| (Self(values), Self(ids)))
    }

    /// See [`topk`](crate::functional::topk).
    pub fn topk(&self, k: usize, dim: impl Dim) -> Result<(Self, Self)> {
        ops::topk(self, k, dim).map(|(values, ids)| (Self(values), Self(ids)))
    }

    /// See [`chunk`](crate::functional::chunk).
    pub fn chunk(&self, chunks: usize, dim: impl Dim) -> Result<Vec<Self>> {
        Ok(ops::chunk(self, chunks, dim)?.into_iter().map(Self).collect())
    }

    /// See [`split`](crate::functional::split).
    pub fn split(&self, sizes: &[usize], dim: impl Dim) -> Result<Vec<Self>> {
        Ok(ops::split(self, sizes, dim)?.into_iter().map(Self).collect())
    }

    /// See [`relu`](crate::relu).
    pub fn relu(&self) -> Result<Self> {
        activation::relu(self, Default::default()).map(Self)
    }

    /// See [`tanh`](crate::tanh).
    pub fn tanh(&self) -> Result<Self> {
        activation::tanh(self, Default::default()).map(Self)
    }

    /// See [`sigmoid`](crate::sigmoid).
    pub fn sigmoid(&self) -> Result<Self> {
        activation::sigmoid(self, Default::default()).map(Self)
    }

    /// See [`silu`](crate::silu).
    pub fn silu(&self) -> Result<Self> {
        activation::silu(self, Default::default()).map(Self)
    }

    /// The exact [`gelu`](crate::gelu), which is PyTorch's default.
    pub fn gelu_erf(&self) -> Result<Self> {
        activation::gelu(self, Default::default()).map(Self)
    }

    /// Its approximation by tanh, which is what candle calls `gelu`.
    pub fn gelu(&self) -> Result<Self> {
        activation::gelu(self, GELUOptions::default().approximate(GELUApproximation::Tanh)).map(Self)
    }

    /// See [`softmax`](crate::softmax).
    pub fn softmax(&self, dim: impl Dim) -> Result<Self> {
        let dim = dim.to_index(self.shape(), "softmax")?;
        activation::softmax(self, SoftmaxOptions::default().dim(dim as isize)).map(Self)
    }

    /// See [`log_softmax`](crate::log_softmax).
    pub fn log_softmax(&self, dim: impl Dim) -> Result<Self> {
        let dim = dim.to_index(self.shape(), "log_softmax")?;
        activation::log_softmax(self, LogSoftmaxOptions::default().dim(dim as isize)).map(Self)
    }
}

/// Each row has an operator, and what it gives for a number on its left.
macro_rules! operators {
    ($($trait:ident::$method:ident, |$number:ident, $x:ident| $reversed:expr;)*) => {$(
        operators!(@for Chain, $trait, $method, |$number, $x| $reversed);
        operators!(@for &Chain, $trait, $method, |$number, $x| $reversed);
    )*};
    (@for $chain:ty, $trait:ident, $method:ident, |$number:ident, $x:ident| $reversed:expr) => {
        impl<B: Operand> $trait<B> for $chain {
            type Output = Result<Chain>;

            fn $method(self, other: B) -> Result<Chain> {
                ops::$method(&self, other).map(Chain)
            }
        }

        impl $trait<$chain> for &Tensor {
            type Output = Result<Chain>;

            fn $method(self, other: $chain) -> Result<Chain> {
                ops::$method(self, other).map(Chain)
            }
        }

        impl $trait<$chain> for Tensor {
            type Output = Result<Chain>;

            fn $method(self, other: $chain) -> Result<Chain> {
                ops::$method(&self, other).map(Chain)
            }
        }

        impl $trait<$chain> for f64 {
            type Output = Result<Chain>;

            fn $method(self, other: $chain) -> Result<Chain> {
                let ($number, $x): (f64, &Chain) = (self, &other);
                $reversed
            }
        }
    };
}

operators! {
    Add::add, |number, x| x + number;
    Sub::sub, |number, x| x.affine(-1.0, number);
    Mul::mul, |number, x| x * number;
    Div::div, |number, x| ops::number_over(number, x).map(Chain);
}

impl Neg for Chain {
    type Output = Result<Chain>;

    fn neg(self) -> Result<Chain> {
        -&self
    }
}

impl Neg for &Chain {
    type Output = Result<Chain>;

    fn neg(self) -> Result<Chain> {
        ops::neg(self).map(Chain)
    }
}

impl Deref for Chain {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl AsRef<Tensor> for Chain {
    fn as_ref(&self) -> &Tensor {
        self
    }
}

impl From<Chain> for Tensor {
    fn from(chain: Chain) -> Self {
        chain.0
    }
}

impl Detach for Chain {
    fn detached(self) -> Self {
        self.detach()
    }
}

impl Operand for Chain {
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}
