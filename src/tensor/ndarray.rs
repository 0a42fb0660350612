//! To and from the arrays of the `ndarray` crate.

use ndarray::{Array, ArrayD, ArrayViewD, Dimension};

use super::Tensor;
use crate::{Element, Error, Result};

/// Takes the array's memory if it is in standard layout, and copies it otherwise.
impl<T: Element, D: Dimension + 'static> From<Array<T, D>> for Tensor {
    fn from(array: Array<T, D>) -> Self {
        struct Standard<T, D>(Array<T, D>);
        impl<T, D: Dimension> AsRef<[T]> for Standard<T, D> {
            fn as_ref(&self) -> &[T] {
                self.0.as_slice().unwrap_or_default()
            }
        }
        let shape = array.shape().to_vec();
        match array.is_standard_layout() {
            true => Self::from_owner(Standard(array), &shape).into(),
            false => Self::from_vec(array.iter().copied().collect(), &shape).into(),
        }
    }
}

impl Tensor {
    /// The elements as an `ndarray` view, without a copy. They must be of type `T`.
    ///
    /// ```
    /// let array = ndarray::array![[1i32, 2], [3, 4]];
    /// let x = tensorkiln::Tensor::from(array.clone().reversed_axes()).t();
    /// assert_eq!(x.as_ndarray::<i32>()?, array.into_dyn());
    /// # Ok::<(), tensorkiln::Error>(())
    /// ```
    #[track_caller]
    pub fn as_ndarray<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(self.shape()?, self.as_slice()?).map_err(Error::new)
    }

    /// A copy of the elements as an `ndarray` array. They must be of type `T`.
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        Ok(self.as_ndarray()?.to_owned())
    }
}
