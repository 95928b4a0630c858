//! The 8-bit floats of the OCP specification. Conversions have no branches, so that they vectorize.

use super::element::Element;

/// `Float8<3>` is e4m3, which has no infinity, and `Float8<2>` is e5m2.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Float8<const MANTISSA_BITS: u32>(u8);

impl<const MANTISSA_BITS: u32> Float8<MANTISSA_BITS> {
    /// From this format's mantissa to that of f32.
    const SHIFT: u32 = 23 - MANTISSA_BITS;
    const BIAS: u32 = (1 << (6 - MANTISSA_BITS)) - 1;
    /// Added to the shifted bits of a normal number, it gives those of the f32.
    const BIAS_DIFFERENCE: u32 = (127 - Self::BIAS) << 23;
    const MIN_NORMAL_BITS: u32 = Self::BIAS_DIFFERENCE + (1 << 23);
    /// The f32 whose last bit has the value of the smallest subnormal.
    const SUBNORMAL_OFFSET: f32 = f32::from_bits(Self::MIN_NORMAL_BITS + (Self::SHIFT << 23));
    const NAN: u32 = 0x7f;
    /// What a value beyond the largest finite one rounds to: NaN, or infinity.
    const OVERFLOW: u32 = if MANTISSA_BITS == 3 { Self::NAN } else { 0x7c };
}

impl<const MANTISSA_BITS: u32> Element for Float8<MANTISSA_BITS> {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        let (sign, code) = (u32::from(self.0 & 0x80) << 24, u32::from(self.0 & 0x7f));
        let offset = Self::SUBNORMAL_OFFSET;
        let subnormal = (f32::from_bits(offset.to_bits() + code) - offset).to_bits();
        let normal = (code << Self::SHIFT) + Self::BIAS_DIFFERENCE;
        let finite = if code < 1 << MANTISSA_BITS { subnormal } else { normal };
        let special = if code == 0x7c { f32::INFINITY } else { f32::NAN }.to_bits();
        f32::from_bits(sign | if code < Self::OVERFLOW { finite } else { special })
    }

    /// Rounds to nearest even.
    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let (sign, bits) = (wide.to_bits() >> 24 & 0x80, wide.abs().to_bits());
        let offset = Self::SUBNORMAL_OFFSET;
        let subnormal = (wide.abs() + offset).to_bits().wrapping_sub(offset.to_bits());
        let rounded = bits + (1 << (Self::SHIFT - 1)) - 1 + (bits >> Self::SHIFT & 1);
        let normal = rounded.wrapping_sub(Self::BIAS_DIFFERENCE) >> Self::SHIFT;
        let code = if bits < Self::MIN_NORMAL_BITS { subnormal } else { normal };
        Self((sign | if wide.is_nan() { Self::NAN } else { code.min(Self::OVERFLOW) }) as u8)
    }
}
