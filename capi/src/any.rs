//! `tk_any`, which only points, and `tk_value`, which owns.

use std::ffi::c_char;
use std::ptr;

use tensorkiln::{Any, Result, Tensor};

use crate::boundary::{Out, Status, answer, array, free, give, required, text};
use crate::types::{CType, Storage};

/// Also what stops a list that contains itself.
const MAX_DEPTH: usize = 32;

// `tk_kind`.
const NONE: i32 = 0;
const BOOLEAN: i32 = 1;
const INTEGER: i32 = 2;
const NUMBER: i32 = 3;
const TEXT: i32 = 4;
const TENSOR: i32 = 5;
const TYPE: i32 = 6;
const LIST: i32 = 7;
const MAP: i32 = 8;

#[repr(C)]
pub struct CAny {
    kind: i32,
    integer: i64,
    number: f64,
    text: *const c_char,
    tensor: *const Tensor,
    ty: CType,
    count: usize,
    items: *const CAny,
    keys: *const *const c_char,
}

impl CAny {
    fn of_kind(kind: i32) -> Self {
        let (text, tensor, items, keys) = (ptr::null(), ptr::null(), ptr::null(), ptr::null());
        Self { kind, integer: 0, number: 0.0, text, tensor, ty: CType::NONE, count: 0, items, keys }
    }

    pub fn show_all<'a>(
        values: impl IntoIterator<Item = &'a Any>,
        storage: &mut Storage,
    ) -> Result<*const Self> {
        let items =
            values.into_iter().map(|value| Self::show(value, storage)).collect::<Result<_>>()?;
        Ok(storage.array(items))
    }

    fn show(any: &Any, storage: &mut Storage) -> Result<Self> {
        Ok(match any {
            Any::None => Self::of_kind(NONE),
            &Any::Bool(value) => Self { integer: value.into(), ..Self::of_kind(BOOLEAN) },
            &Any::Int(integer) => Self { integer, ..Self::of_kind(INTEGER) },
            &Any::Float(number) => Self { number, ..Self::of_kind(NUMBER) },
            Any::Text(text) => Self { text: storage.text(text), ..Self::of_kind(TEXT) },
            Any::Tensor(tensor) => {
                Self { tensor: storage.array(vec![tensor.clone()]), ..Self::of_kind(TENSOR) }
            }
            Any::Type(ty) => {
                Self { ty: CType::new(ty.dtype(), ty.shape(), storage), ..Self::of_kind(TYPE) }
            }
            Any::List(values) => Self {
                count: values.len(),
                items: Self::show_all(values, storage)?,
                ..Self::of_kind(LIST)
            },
            Any::Map(values) => {
                let keys = values.keys().map(|key| storage.text(key)).collect();
                let (keys, items) =
                    (storage.array(keys), Self::show_all(values.values(), storage)?);
                Self { count: values.len(), items, keys, ..Self::of_kind(MAP) }
            }
            other => bail!("{other:?} has no form in C"),
        })
    }

    /// # Safety
    /// There must be `count` items, each as [`CAny::read`] needs.
    pub unsafe fn read_all(items: *const Self, count: usize, depth: usize) -> Result<Vec<Any>> {
        ensure!(depth <= MAX_DEPTH, "a value is nested more than {MAX_DEPTH} deep");
        // SAFETY: the caller says so.
        unsafe {
            array(items, count, "an array of values")?
                .iter()
                .map(|item| item.read(depth + 1))
                .collect()
        }
    }

    /// # Safety
    /// The fields of its kind must be null, or point at what the header says.
    unsafe fn read(&self, depth: usize) -> Result<Any> {
        // SAFETY: the caller says so.
        Ok(unsafe {
            match self.kind {
                NONE => Any::None,
                BOOLEAN => Any::Bool(self.integer != 0),
                INTEGER => Any::Int(self.integer),
                NUMBER => Any::Float(self.number),
                TEXT => text(self.text, "text")?.into(),
                TENSOR => required(self.tensor.as_ref(), "tensor")?.into(),
                TYPE => self.ty.read()?.into(),
                LIST => Any::List(Self::read_all(self.items, self.count, depth)?),
                MAP => {
                    let keys = array(self.keys, self.count, "keys")?.iter();
                    let entries = keys.zip(Self::read_all(self.items, self.count, depth)?);
                    let entries =
                        entries.map(|(&key, value)| Ok((text(key, "a key")?.to_owned(), value)));
                    Any::Map(entries.collect::<Result<_>>()?)
                }
                kind => bail!("{kind} is not a tk_kind"),
            }
        })
    }
}

pub struct Value {
    pub any: Any,
    shown: *const CAny,
    _storage: Storage,
}

impl Value {
    pub fn new(any: Any) -> Result<Self> {
        let mut storage = Storage::default();
        Ok(Self { shown: CAny::show_all([&any], &mut storage)?, any, _storage: storage })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tk_value_new(any: Option<&CAny>, out: Out<Option<Box<Value>>>) -> Status {
    // SAFETY: the header says what each kind points at.
    give(out, || Value::new(unsafe { required(any, "any")?.read(0) }?))
}

#[unsafe(no_mangle)]
extern "C" fn tk_value_get(value: Option<&Value>, out: Out<*const CAny>) -> Status {
    answer(out, || Ok(required(value, "value")?.shown))
}

#[unsafe(no_mangle)]
extern "C" fn tk_value_free(value: Option<Box<Value>>) {
    free(value);
}
