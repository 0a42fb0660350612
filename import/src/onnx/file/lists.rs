//! The lists of an attribute, in about as little memory as the file gives them.
//!
//! An ensemble of trees is a dozen lists with an entry for each node, and most entries are small
//! numbers or one of a few words. As `i64`s and slices they would take three times the file's size.
//! Each type has the three methods that prost calls on a `oneof` field.

#![allow(missing_docs)]

use std::sync::OnceLock;

use bytes::{Buf, BufMut, Bytes};
use prost::DecodeError;
use prost::encoding::{self, DecodeContext, WireType};

/// A list of integers.
#[derive(Clone, Debug, Default)]
pub struct Ints {
    len: usize,
    /// Bits `16 * k..16 * (k + 1)` of each number, up to the last in which they are not all 0.
    planes: [Vec<u16>; 4],
    whole: OnceLock<Vec<i64>>,
}

impl Ints {
    const TAG: u32 = 8;

    /// The list with nothing in it.
    pub fn empty() -> &'static Self {
        static EMPTY: Ints =
            Ints { len: 0, planes: [const { Vec::new() }; 4], whole: OnceLock::new() };
        &EMPTY
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number at a position, or 0 past the end.
    pub fn get(&self, at: usize) -> i64 {
        let parts = self.planes.iter().rev().map(|plane| plane.get(at).copied().unwrap_or(0));
        parts.fold(0, |high, part| high << 16 | i64::from(part))
    }

    pub fn iter(&self) -> impl Iterator<Item = i64> {
        (0..self.len).map(|at| self.get(at))
    }

    /// Takes 8 bytes for each number from the first call on.
    pub fn as_slice(&self) -> &[i64] {
        self.whole.get_or_init(|| self.iter().collect())
    }

    fn push(&mut self, number: i64) {
        for (k, plane) in self.planes.iter_mut().enumerate() {
            let part = (number >> (16 * k)) as u16;
            if part != 0 {
                plane.resize(self.len, 0);
                plane.push(part);
            }
        }
        self.len += 1;
    }

    pub(super) fn merge(
        field: &mut Option<Self>,
        _tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let read = |list: &mut Self, buf: &mut _, wire_type, context| {
            let mut number = 0;
            encoding::int64::merge(wire_type, &mut number, buf, context).map(|()| list.push(number))
        };
        let list = field.get_or_insert_default();
        if wire_type != WireType::LengthDelimited {
            return read(list, buf, wire_type, context);
        }
        encoding::merge_loop(list, buf, context, |list, buf, context| {
            read(list, buf, WireType::Varint, context)
        })
    }

    pub(super) fn encode(&self, buf: &mut impl BufMut) {
        self.iter().for_each(|number| encoding::int64::encode(Self::TAG, &number, buf));
    }

    pub(super) fn encoded_len(&self) -> usize {
        self.iter().map(|number| encoding::int64::encoded_len(Self::TAG, &number)).sum()
    }
}

impl PartialEq for Ints {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl FromIterator<i64> for Ints {
    fn from_iter<I: IntoIterator<Item = i64>>(numbers: I) -> Self {
        let mut list = Self::default();
        numbers.into_iter().for_each(|number| list.push(number));
        list
    }
}

/// A list of texts, which need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Texts {
    words: Vec<Bytes>,
    /// For each entry, its place in `words`.
    places: Ints,
}

impl Texts {
    const TAG: u32 = 9;
    /// How many of the first words are stored once, however often they occur.
    const SHARED: usize = 8;

    pub fn iter(&self) -> impl Iterator<Item = &Bytes> {
        self.places.iter().map(|place| &self.words[place as usize])
    }

    fn push(&mut self, text: Bytes) {
        let known = self.words.iter().take(Self::SHARED).position(|word| *word == text);
        self.places.push(known.unwrap_or(self.words.len()) as i64);
        self.words.extend(known.is_none().then_some(text));
    }

    pub(super) fn merge(
        field: &mut Option<Self>,
        _tag: u32,
        wire_type: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let mut text = Bytes::new();
        encoding::bytes::merge(wire_type, &mut text, buf, context)?;
        field.get_or_insert_default().push(text);
        Ok(())
    }

    pub(super) fn encode(&self, buf: &mut impl BufMut) {
        self.iter().for_each(|text| encoding::bytes::encode(Self::TAG, text, buf));
    }

    pub(super) fn encoded_len(&self) -> usize {
        self.iter().map(|text| encoding::bytes::encoded_len(Self::TAG, text)).sum()
    }
}

impl FromIterator<Bytes> for Texts {
    fn from_iter<I: IntoIterator<Item = Bytes>>(texts: I) -> Self {
        let mut list = Self::default();
        texts.into_iter().for_each(|text| list.push(text));
        list
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::onnx::file::proto::Attribute;

    /// The same fields as prost reads them.
    #[derive(Clone, PartialEq, Message)]
    struct Plain {
        #[prost(int64, repeated, tag = "8")]
        ints: Vec<i64>,
        #[prost(bytes = "bytes", repeated, tag = "9")]
        texts: Vec<Bytes>,
    }

    #[test]
    fn lists_hold_what_the_file_does_whether_packed_or_not() {
        let ints = vec![0, 7, 0, 1 << 16, 65_535, -1, 3, i64::MIN, i64::MAX, 1 << 32, 0, 0];
        let texts = (0..40).map(|at| "x".repeat(at * 7 % 11).into()).collect();
        let plain = Plain { ints, texts };
        let packed = plain.encode_to_vec();
        let unpacked = Attribute::decode(&*packed).unwrap().encode_to_vec();
        assert_eq!(Plain::decode(&*unpacked).unwrap(), plain);
        for file in [packed, unpacked] {
            let attribute = Attribute::decode(&*file).unwrap();
            assert_eq!(attribute.ints().as_slice(), plain.ints);
            assert!(attribute.texts().eq(&plain.texts));
            assert!(Attribute::decode(&file[..2 + usize::from(file[0] == 0x40)]).is_err());
        }
    }
}
