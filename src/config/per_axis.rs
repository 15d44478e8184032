//! Options with a value for each spatial axis.

use std::ops::Deref;

use super::invalid::{Checked, Invalid};
use super::json::Json;
use super::setting::Setting;

/// A value for each of `D` spatial axes. In a setter and in JSON, one value does for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PerAxis<const D: usize, T = usize>(pub [T; D]);

impl<const D: usize, T> Deref for PerAxis<D, T> {
    type Target = [T; D];

    fn deref(&self) -> &[T; D] {
        &self.0
    }
}

impl<const D: usize, T: From<usize> + Copy> From<usize> for PerAxis<D, T> {
    fn from(value: usize) -> Self {
        Self([value.into(); D])
    }
}

impl<const D: usize, T: From<usize>> From<[usize; D]> for PerAxis<D, T> {
    fn from(values: [usize; D]) -> Self {
        Self(values.map(T::from))
    }
}

impl<const D: usize> From<[Option<usize>; D]> for PerAxis<D, Option<usize>> {
    fn from(values: [Option<usize>; D]) -> Self {
        Self(values)
    }
}

impl<const D: usize, T: Setting + Copy> Setting for PerAxis<D, T> {
    fn read(json: Json) -> Checked<Self> {
        match Vec::read(json)?[..] {
            [value] => Ok(Self([value; D])),
            ref values => values.try_into().map(Self).map_err(|_| {
                Invalid::new(format!("expected one number, or one for each of {D} axes, found {}", values.len()))
            }),
        }
    }

    fn write(&self) -> Json {
        self.to_vec().write()
    }
}

/// A value for all spatial axes, however many the input has, or one for each.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OneOrEach<T> {
    /// For all.
    One(T),
    /// For each.
    Each(Vec<T>),
}

impl<T: Copy> OneOrEach<T> {
    /// The number of axes, if it lists them.
    pub(crate) fn axes(&self) -> Option<usize> {
        if let Self::Each(values) = self { Some(values.len()) } else { None }
    }

    pub(crate) fn along(&self, axis: usize) -> T {
        match self {
            Self::One(value) => *value,
            Self::Each(values) => values[axis],
        }
    }

    pub(crate) fn values(&self) -> &[T] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Each(values) => values,
        }
    }
}

impl From<usize> for OneOrEach<usize> {
    fn from(value: usize) -> Self {
        Self::One(value)
    }
}

impl From<isize> for OneOrEach<isize> {
    fn from(value: isize) -> Self {
        Self::One(value)
    }
}

impl From<f64> for OneOrEach<f64> {
    fn from(value: f64) -> Self {
        Self::One(value)
    }
}

impl<T, const N: usize> From<[T; N]> for OneOrEach<T> {
    fn from(values: [T; N]) -> Self {
        Self::Each(values.into())
    }
}

impl<T: Clone> From<&[T]> for OneOrEach<T> {
    fn from(values: &[T]) -> Self {
        Self::Each(values.into())
    }
}

impl<T: Setting + Copy> Setting for OneOrEach<T> {
    fn read(json: Json) -> Checked<Self> {
        if let Json::List(_) = json { Vec::read(json).map(Self::Each) } else { T::read(json).map(Self::One) }
    }

    fn write(&self) -> Json {
        match self {
            Self::One(value) => value.write(),
            Self::Each(values) => values.write(),
        }
    }

    fn check(&self) -> Checked {
        self.values().iter().try_for_each(T::check)
    }
}
