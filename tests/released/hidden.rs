//! What the release hides from its documentation, but an outside crate can still reach.

use candle_core::{DType, Module, Tensor};
use candle_layers::{
    __Field, __FieldKind, __Result, __isolate_backward, Custom, Dropout, Formula, Layer, Linear, ModelConfig, ReLU,
    Real, Sequential, Softmax, SquaredReLU, Visitor, VisitorMut, impl_layer, swiglu_pair,
};

use crate::check::{close, copyable, matrix, names, normal_cdf, shareable, values, variable, vector};
use crate::formulas::expressions;

/// A field type of the user's own, which shows two tensors.
#[derive(Clone)]
struct Complex(Tensor, Tensor);

impl __Field for Complex {
    fn show<'a>(&'a self, name: &str, kind: __FieldKind, visitor: Visitor<'_, 'a>) {
        self.0.show(&format!("{name}_re"), kind, visitor);
        self.1.show(&format!("{name}_im"), kind, visitor);
    }

    fn lend(&mut self, name: &str, kind: __FieldKind, visitor: VisitorMut) -> __Result<()> {
        self.0.lend(&format!("{name}_re"), kind, visitor)?;
        self.1.lend(&format!("{name}_im"), kind, visitor)
    }
}

/// `@members` writes the two traversals alone, and leaves room for other methods.
#[derive(Clone)]
struct Rotation {
    angle: Complex,
    table: Option<Tensor>,
    act: ReLU,
}

impl Layer for Rotation {
    impl_layer!(@members angle: Parameter, table: Buffer, act: Parameter,);

    fn config_record(&self) -> Option<String> {
        Some("{}".into())
    }
}

/// A layer that merely stands for another.
#[derive(Clone)]
struct Wrapper<L>(L);

impl<L: Layer + Clone> Layer for Wrapper<L> {
    fn wrapped(&self) -> Option<&dyn Layer> {
        Some(&self.0)
    }

    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        Some(&mut self.0)
    }
}

/// `FAR`, with a minus sign in single precision.
struct Precision;

impl Formula for Precision {
    const NAME: &str = "Precision";
    const OPTIONS: [&str; 0] = [];

    fn value<R: Real>(_: R, _: [R; 0]) -> R {
        R::from(if R::WIDE { R::FAR } else { -R::FAR })
    }
}

pub fn run() -> __Result<()> {
    fields()?;
    wrapping();
    streams()?;
    calls()?;
    isolated_backward()?;
    primitives()
}

fn fields() -> __Result<()> {
    let angle = Complex(vector(&[1.0]), vector(&[2.0]));
    let mut rotation = Rotation { angle, table: Some(vector(&[3.0])), act: ReLU::default() };
    assert_eq!(names(rotation.named_parameters()), ["angle_re", "angle_im"]);
    assert_eq!(names(rotation.named_buffers()), ["table"]);
    assert_eq!(names(rotation.named_children()), ["act"]);
    rotation.to_dtype(DType::F32)?;
    assert_eq!(rotation.angle.1.dtype(), DType::F32);
    assert_eq!(Wrapper(rotation).config_record().unwrap(), "{}");

    for kind in [__FieldKind::Parameter, __FieldKind::Buffer] {
        copyable(&kind);
        shareable(&kind);
    }
    Ok(())
}

fn wrapping() {
    let mut wrapper = Wrapper(Linear::new(matrix([[1.0]]), None));
    assert_eq!(wrapper.name(), "Linear");
    assert_eq!(names(wrapper.named_parameters()), ["weight"]);
    wrapper.eval();
    assert!(!wrapper.0.is_training());
    assert!(wrapper.0.wrapped().is_none() && wrapper.0.wrapped_mut().is_none());

    let model = Sequential::new().with(ReLU::default());
    let recorded: ModelConfig = serde_json::from_str(&model.config_record().unwrap()).unwrap();
    assert_eq!(Some(recorded), ModelConfig::describing(&model));
    assert!(ReLU::default().config_record().is_none());
}

/// A stream's type has no name outside the crate, but it can be cloned, moved and made anew.
fn streams() -> __Result<()> {
    let x = vector(&[1.0; 128]);
    let first_mask = values(&Dropout::default().with_seed(1).forward(&x)?);
    let (source, mut target) = (Dropout::default().with_seed(1), Dropout::default().with_seed(2));
    shareable(source.stream().unwrap());
    *target.stream_mut().unwrap() = source.stream().unwrap().clone();
    close(&target.forward(&x)?, &first_mask);

    let mut target = target.with_seed(1);
    *target.stream_mut().unwrap() = Default::default();
    assert_ne!(values(&target.forward(&x)?), first_mask);
    assert!(ReLU::default().stream().is_none() && ReLU::default().stream_mut().is_none());
    Ok(())
}

fn calls() -> __Result<()> {
    let (x, grad) = (vector(&[-1.0, 3.0]), vector(&[5.0, 7.0]));
    let call = SquaredReLU::default().next_call(false).unwrap();
    copyable(&call);
    close(&call.apply(&x, false)?, &[0.0, 9.0]);
    close(&call.value(&x)?.into_tensor(), &[0.0, 9.0]);
    let column = call.gradient(&x, &grad)?.with_shape((2, 1)).into_tensor();
    assert_eq!(column.dims(), [2, 1]);
    close(&column, &[0.0, 42.0]);

    call.gradient_in_place(&x, &grad)?;
    close(&grad, &[0.0, 42.0]);
    call.apply(&x, true)?;
    close(&x, &[0.0, 9.0]);
    assert!(Softmax::default().next_call(false).is_none());
    Ok(())
}

fn isolated_backward() -> __Result<()> {
    // silu(0) = 0 and silu′(0) = 1/2.
    let (gate, up) = (variable(vector(&[0.0])), variable(vector(&[3.0])));
    let (output, backward) = __isolate_backward(|| swiglu_pair(&gate, &up))?;
    close(&output, &[0.0]);
    for grad in [4.0, 10.0] {
        let gradients: Vec<Option<Tensor>> = backward(&vector(&[grad]))?;
        close(gradients[0].as_ref().unwrap(), &[1.5 * grad]);
        close(gradients[1].as_ref().unwrap(), &[0.0]);
    }
    Ok(())
}

/// The items of `Real`'s hidden supertrait.
fn primitives() -> __Result<()> {
    expressions! {
        x in [-1.5, 0.0, 2.0];
        x.neg_abs() => -x.abs(),
        x.neg_abs().scaled_exp() * R::UNSCALE => (-x.abs()).exp(),
        x.abs().scaled_normal_tail() * R::UNSCALE => normal_cdf(-x.abs()),
    }

    // At FAR, x·e⁻ˣ is below half of the smallest positive number: 2⁻¹⁰⁷⁴ in f64, and 2⁻¹⁴⁹ in f32.
    for (dtype, sign, exponent) in [(DType::F64, 1.0, -1075.0), (DType::F32, -1.0, -150.0)] {
        let far = sign * values(&Custom::new(Precision, [])?.forward(&vector(&[0.0]).to_dtype(dtype)?)?)[0];
        assert!(far > 1.0 && far.ln() - far < exponent * std::f64::consts::LN_2);
    }
    Ok(())
}
