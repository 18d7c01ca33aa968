//! The types of arrays.

use std::fmt;

use super::v1::{ArrayType, ElementType};
use crate::error::{Result, error, fail};

const MOST_DIMS: usize = 32;

impl ArrayType {
    /// Refuses what is not a type, since a library may crash on that.
    pub fn byte_size(&self) -> Result<usize> {
        use ElementType::*;
        let element = match self.element_type() {
            Token => 0,
            Pred | S1 | S2 | S4 | S8 | U1 | U2 | U4 | U8 | F4e2m1fn | F6e2m3fn | F6e3m2fn => 1,
            F8e3m4 | F8e4m3 | F8e4m3fn | F8e4m3fnuz | F8e4m3b11fnuz | F8e5m2 | F8e5m2fnuz | F8e5m3fnu | F8e8m0fnu => 1,
            S16 | U16 | F16 | Bf16 => 2,
            S32 | U32 | F32 => 4,
            S64 | U64 | F64 | C64 => 8,
            C128 => 16,
            Unspecified => {
                fail!(INVALID_ARGUMENT, "{} is not an element type; see tpud.v1.ElementType", self.element_type)
            }
        };
        if self.dims.len() > MOST_DIMS {
            fail!(INVALID_ARGUMENT, "an array has {} dimensions; the limit is {MOST_DIMS}", self.dims.len());
        }
        // The other sides of an empty array must not overflow either: a library multiplies them out.
        let spanned = self
            .dims
            .iter()
            .try_fold(element, |size: i64, &side| if side < 0 { None } else { size.checked_mul(side.max(1)) });
        let Some(spanned) = spanned else {
            fail!(INVALID_ARGUMENT, "{self} has a negative or impossibly large size");
        };
        Ok(if self.dims.contains(&0) { 0 } else { spanned as usize })
    }
}

/// As XLA writes it: `f32[2,3]`.
impl fmt::Display for ArrayType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = self.element_type().as_str_name().trim_start_matches("ELEMENT_TYPE_").to_lowercase();
        let dims: Vec<_> = self.dims.iter().map(i64::to_string).collect();
        write!(f, "{element}[{}]", dims.join(","))
    }
}

/// The type in a request, and its size in bytes.
pub fn required(given: Option<&ArrayType>) -> Result<(&ArrayType, usize)> {
    let given = given.ok_or_else(|| error!(INVALID_ARGUMENT, "type is missing"))?;
    Ok((given, given.byte_size()?))
}
