//! NumPy's `.npy`, and `.npz`, which is a zip archive of those.
//!
//! The header is a Python dictionary, but for a plain array always one of three flat entries. It
//! is read here as just that, since a general parser of literals can be made to recurse.

use std::collections::HashSet;
use std::io::{Cursor, Read, Write};

use tensorkiln_ir::graph::evaluate;
use tensorkiln_ir::{Array, Bytes, DType, Error, Op, Result, TensorType, bail, ensure};

use super::{Contents, Entry};

const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's code for a type, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::BF16 => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.size()))
}

struct Header {
    dtype: DType,
    /// For text, the `u32` code points of one element.
    letters: Option<usize>,
    big_endian: bool,
    column_major: bool,
    shape: Vec<usize>,
}

impl Header {
    fn parse(text: &str) -> Result<Self> {
        let text = text.replace('"', "'");
        let malformed = || Error::new("the npy header is malformed");
        let entry = |key: &str| {
            let (_, rest) = text.split_once(&format!("'{key}'"))?;
            Some(rest.trim_start().strip_prefix(':')?.trim_start())
        };
        let between = |key, open, close| Some(entry(key)?.strip_prefix(open)?.split_once(close)?.0);
        let records = entry("descr").is_some_and(|descr| descr.starts_with('['));
        ensure!(!records, "the array holds records, not numbers");
        let descr = between("descr", '\'', '\'').ok_or_else(malformed)?;
        let plain = descr.trim_start_matches(['<', '>', '|', '=']);
        let letters =
            plain.strip_prefix('U').and_then(|count| count.parse().ok()).filter(|&count| count > 0);
        let number = DType::ALL.into_iter().find(|&t| code(t).as_deref() == Some(plain));
        let Some(dtype) = number.or(letters.map(|_| DType::U32)) else {
            bail!(
                Unsupported,
                "the NumPy type {descr:?} is not supported; use bool, an integer, a float or str"
            );
        };
        let column_major = match entry("fortran_order") {
            Some(flag) if flag.starts_with("True") => true,
            Some(flag) if flag.starts_with("False") => false,
            _ => return Err(malformed()),
        };
        let sizes = between("shape", '(', ')').ok_or_else(malformed)?.split_terminator(',');
        // Python 2 wrote an L after each long integer.
        let sizes = sizes.map(|size| size.trim().trim_end_matches('L')).filter(|s| !s.is_empty());
        let shape = sizes.map(str::parse).collect::<Result<_, _>>().map_err(|_| malformed())?;
        Ok(Self { dtype, letters, big_endian: descr.starts_with('>'), column_major, shape })
    }
}

/// The array in `bytes`, row-major and little-endian however it was stored.
pub fn read(bytes: &Bytes) -> Result<Contents> {
    let Some(rest) = bytes.strip_prefix(MAGIC) else {
        bail!("{}", crate::download::failed_download(bytes).unwrap_or("this is not an npy file"));
    };
    let (start, length) = match *rest {
        [1, _, a, b, ..] => (MAGIC.len() + 4, usize::from(u16::from_le_bytes([a, b]))),
        [2 | 3, _, a, b, c, d, ..] => (MAGIC.len() + 6, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => bail!("the npy file is truncated, or of an unknown version"),
    };
    let Some(mut data) = bytes.slice(start + length..bytes.len()) else {
        bail!("the npy file is truncated inside its header");
    };
    let Header { dtype, letters, big_endian, column_major, shape } =
        Header::parse(&String::from_utf8_lossy(&bytes[start..start + length]))?;
    if big_endian {
        let mut swapped = data.to_vec();
        swapped.chunks_mut(dtype.size()).for_each(<[u8]>::reverse);
        data = Bytes::from_vec(swapped);
    }
    // The letters of a text are one more axis, which is last in either order.
    let (rank, whole) = (shape.len(), Vec::from_iter(shape.iter().copied().chain(letters)));
    let mut array = Array::new(dtype, whole.clone(), data)?;
    if column_major {
        let transposed = array.reshape(shape.iter().rev().copied().chain(letters).collect())?;
        let reverse = Op::Permute((0..rank).rev().chain(letters.map(|_| rank)).collect());
        array = evaluate(&reverse, &[&transposed], &TensorType::new(dtype, whole))?;
    }
    let Some(letters) = letters else { return Ok(Contents::Numbers(array)) };
    let text = |points: &[u32]| {
        let padded = points.iter().map(|&point| char::from_u32(point)).collect::<Option<String>>();
        Some(padded?.trim_end_matches('\0').to_owned())
    };
    let texts = array.to_vec()?.chunks(letters).map(text).collect::<Option<_>>();
    Ok(Contents::Texts {
        shape,
        texts: texts.ok_or_else(|| Error::new("a string is not Unicode"))?,
    })
}

/// The arrays of an `.npz` archive, compressed or not, with their names.
pub fn read_archive(bytes: &Bytes) -> Result<Vec<Entry<Contents>>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(&bytes[..])).map_err(|cause| {
        let unreadable = format!("this is not an npz file, or it is truncated: {cause}");
        Error::new(crate::download::failed_download(bytes).unwrap_or(&unreadable))
    })?;
    let (count, mut names) = (archive.len(), HashSet::new());
    let member = |position| {
        let mut file = archive.by_index(position).map_err(Error::new)?;
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        ensure!(names.insert(name.clone()), "two arrays are named {name:?}");
        let in_array = |error: Error| error.at(format!("array {name:?}"));
        let mut contents = Vec::new();
        file.read_to_end(&mut contents).map_err(|cause| in_array(Error::new(cause)))?;
        let array = read(&Bytes::from_vec(contents)).map_err(in_array);
        Ok((name, array))
    };
    (0..count).map(member).collect()
}

/// Writes `array` as an `.npy` file.
pub fn write(array: &Array, out: &mut dyn Write) -> Result<()> {
    let Some(code) = code(array.dtype()) else {
        bail!("npy has no {} type; use the pb or safetensors format", array.dtype());
    };
    let order = if array.dtype().size() == 1 { '|' } else { '<' };
    write_with(&format!("{order}{code}"), array.shape(), array.bytes(), out)
}

/// Writes an array of `str`.
pub fn write_texts(shape: &[usize], texts: &[&str], out: &mut dyn Write) -> Result<()> {
    let letters = texts.iter().map(|text| text.chars().count()).fold(1, usize::max);
    let points =
        texts.iter().flat_map(|text| text.chars().chain(['\0'].into_iter().cycle()).take(letters));
    let bytes = Vec::from_iter(points.flat_map(|point| u32::from(point).to_le_bytes()));
    write_with(&format!("<U{letters}"), shape, &bytes, out)
}

fn write_with(descr: &str, shape: &[usize], bytes: &[u8], out: &mut dyn Write) -> Result<()> {
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let mut header =
        format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The data starts at a multiple of 64, after a newline.
    let used = MAGIC.len() + 4 + header.len() + 1;
    header = header + &" ".repeat(used.next_multiple_of(64) - used) + "\n";
    let length = u16::try_from(header.len()).map_err(|_| Error::new("too many axes for npy"))?;
    let parts = [MAGIC, &[1, 0], &length.to_le_bytes(), header.as_bytes(), bytes];
    parts.into_iter().try_for_each(|part| out.write_all(part)).map_err(Error::new)
}
