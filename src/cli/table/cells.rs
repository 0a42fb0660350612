//! Numbers as spreadsheets write them.

use std::borrow::Cow;

use tensorkiln_ir::{DType, Scalar};

/// What stands for a missing value, in any case, besides NaN.
const MISSING: [&str; 5] = ["", "NA", "N/A", "#N/A", "NULL"];

/// Reads a table's numbers, which all have one decimal mark.
pub struct Numbers {
    /// Unknown until a number shows it.
    mark: Option<char>,
}

/// Whether `mark` could be what separates the thousands of `number`, which has no fraction.
fn is_grouped(number: &str, mark: char) -> bool {
    let mut groups = number.trim_start_matches(['-', '+']).split(mark);
    let are_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    let leads = |first: &str| {
        (1..=3).contains(&first.len()) && !first.starts_with('0') && are_digits(first)
    };
    groups.next().is_some_and(leads) && groups.all(|group| group.len() == 3 && are_digits(group))
}

impl Numbers {
    pub fn new(decimal_comma: bool) -> Self {
        Self { mark: decimal_comma.then_some(',') }
    }

    /// Takes the decimal mark from `cell`, if none is known and it can be read only one way.
    pub fn observe(&mut self, cell: &str) {
        if self.mark.is_none() {
            let last = cell.chars().rfind(|letter| matches!(letter, '.' | ','));
            self.mark = last.filter(|&mark| !is_grouped(cell.trim(), mark));
        }
    }

    /// `cell` with a decimal point and nothing between its thousands.
    fn plain<'a>(&self, cell: &'a str) -> Result<Cow<'a, str>, &'static str> {
        let (mark, separator) = if self.mark == Some(',') { (',', '.') } else { ('.', ',') };
        if mark == '.' && cell.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',') {
            return Ok(cell.into());
        }
        if self.mark.is_none() && cell.contains(',') {
            return Err(
                "can be read in two ways: if the comma is its decimal mark, give --decimal-comma",
            );
        }
        let cell = cell.replace('\u{2212}', "-");
        let (whole, fraction) = cell.split_once(mark).unwrap_or((&cell, ""));
        let gaps = [separator, ' ', '\u{a0}', '\u{202f}'];
        match gaps.into_iter().find(|&gap| whole.contains(gap)) {
            Some(gap) if !is_grouped(whole, gap) => {
                Err("is not a number with the table's decimal mark")
            }
            _ if cell.contains(mark) => {
                Ok(format!("{}.{fraction}", whole.replace(gaps, "")).into())
            }
            _ => Ok(whole.replace(gaps, "").into()),
        }
    }

    /// The number in `cell`, or what is wrong with it.
    pub fn read(&self, cell: &str, dtype: DType) -> Result<Scalar, &'static str> {
        let cell = cell.trim();
        let plain = self.plain(cell)?;
        let is = |word: &str| cell.eq_ignore_ascii_case(word);
        let number = match plain.parse::<f64>() {
            Ok(number) => number,
            Err(_) if MISSING.into_iter().any(is) => f64::NAN,
            Err(_) if is("true") || is("false") => is("true").into(),
            Err(_) => return Err("is not a number"),
        };
        if dtype.is_float() {
            return Ok(Scalar::from_f64(dtype, number));
        }
        if number.is_nan() {
            return Err("is missing, but the model takes integers there");
        }
        // A float this large has lost digits.
        let whole = plain
            .parse::<i128>()
            .ok()
            .or((number.fract() == 0.0 && number.abs() < 1e15).then_some(number as i128));
        let scalar = whole.map(|whole| Scalar::from_i64(dtype, whole as i64));
        scalar
            .filter(|scalar| Some(scalar.to_i128()) == whole)
            .ok_or("is not an integer that the model can take")
    }
}
