//! What the math functions need to know of `f32` and of `f64`.
//!
//! The polynomials are weighted minimax fits, with coefficients rounded one at a time.

use tensorkiln_ir::kernel::Lane;

pub struct Format {
    pub fraction_bits: u32,
    /// The exponent field of 1.
    pub bias: f64,
    /// ln 2 as a sum. The first part has few bits, so its product with an exponent is exact.
    pub ln_2: [f64; 2],
    /// Pi as a sum.
    pub pi: [f64; 3],
    /// At this argument both of the factors that make 2^n in `exp` are 0. The result is then exact,
    /// where an underflow would cost some processors a hundred cycles for each masked score of a softmax.
    pub exp_floor: f64,
    /// Just past where `e^x` overflows.
    pub exp_ceiling: f64,
    /// From here on, `e^-x` is lost beside 1.
    pub exp_negligible: f64,
    pub periodic_limit: f64,
    /// `(e^r - 1 - r) / r^2` for `|r| <= ln 2 / 2`.
    pub exp_tail: &'static [f64],
    /// `(sin r - r) / r^3` in `r^2`, for `|r|` a little past `pi / 2`.
    pub sin_tail: &'static [f64],
    /// The same of the tangent, a little past `pi / 4`.
    pub tan_tail: &'static [f64],
    /// The same of the arcsine, up to 1/2.
    pub asin_tail: &'static [f64],
    /// The same of the arctangent, up to 1.
    pub atan_tail: &'static [f64],
}

impl Format {
    pub fn of(lane: Lane) -> &'static Self {
        if lane == Lane::F64 { &DOUBLE } else { &SINGLE }
    }

    /// The least float whose last place is 1.
    pub fn unit(&self) -> f64 {
        (1_u64 << self.fraction_bits) as f64
    }
}

#[rustfmt::skip]
static SINGLE: Format = Format {
    fraction_bits: 23,
    bias: 127.0,
    ln_2: [355.0 / 512.0, std::f64::consts::LN_2 - 355.0 / 512.0],
    pi: [std::f32::consts::PI as f64, -8.742278e-8, -3.430249e-15],
    exp_floor: -176.0,
    exp_ceiling: 88.8,
    exp_negligible: 20.0,
    periodic_limit: 65536.0,
    exp_tail: &[0.49999997, 0.16666546, 0.041667435, 0.00836626, 0.0013870654],
    sin_tail: &[-0.1666666, 0.008333065, -0.00019809222, 2.6045336e-6],
    tan_tail: &[0.33333352, 0.13332577, 0.054069914, 0.021229438, 0.01097537, -9.081317e-5, 0.004466851],
    asin_tail: &[0.16666752, 0.0749531, 0.04546902, 0.024185503, 0.042157013],
    atan_tail: &[
        -0.33333153, 0.19993767, -0.14211005, 0.106657974, -0.07551761, 0.043206424, -0.016364552,
        0.002919844,
    ],
};

#[rustfmt::skip]
static DOUBLE: Format = Format {
    fraction_bits: 52,
    bias: 1023.0,
    ln_2: [0.6931471803691238, 1.9082149292705877e-10],
    pi: [std::f64::consts::PI, 1.2246467991473532e-16, -2.9947698097183397e-33],
    exp_floor: -1418.2,
    exp_ceiling: 709.9,
    exp_negligible: 40.0,
    periodic_limit: 1073741824.0,
    exp_tail: &[
        0.5, 0.16666666666666677, 0.041666666666666616, 0.008333333333321442, 0.0013888888888919696,
        0.00019841269886577197, 2.4801587245940103e-5, 2.7557243768162713e-6, 2.75573456961502e-7,
        2.510918910292748e-8, 2.0891702391644607e-9,
    ],
    sin_tail: &[
        -0.16666666666666666, 0.008333333333333207, -0.00019841269841212387, 2.755731921153591e-6,
        -2.505210689980868e-8, 1.6058940699905809e-10, -7.643009845224547e-13, 2.7213034373014867e-15,
    ],
    tan_tail: &[
        0.33333333333332765, 0.13333333333416414, 0.05396825392579271, 0.021869489630301147,
        0.008863218860770641, 0.003592291842007504, 0.0014547410477963156, 0.0005951364359372097,
        0.00022216704319717585, 0.0001369664731673668, -2.7011176735181915e-5, 9.002978714555818e-5,
        -4.518984229799265e-5, 2.0938958708099546e-5,
    ],
    asin_tail: &[
        0.16666666666665408, 0.07500000000337065, 0.044642856828315654, 0.030381959136791,
        0.02237175806525583, 0.01735970443293936, 0.013885239465323267, 0.012169181931965393,
        0.006528114436981154, 0.01952786364333482, -0.016223599993265267, 0.03191181177269131,
    ],
    atan_tail: &[
        -0.33333333333333065, 0.19999999999951082, -0.1428571428255706, 0.11111111006566174,
        -0.09090906995729683, 0.07692279762059319, -0.06666403473762543, 0.05880524562806931,
        -0.05253504869916884, 0.047222779758224594, -0.04219067841738534, 0.036639731040442554,
        -0.02990051612731975, 0.021980867270718678, -0.013896904072838475, 0.007193975582625547,
        -0.0028836450324445546, 0.0008308808329079993, -0.00015206702899295979, 1.3215830667320913e-5,
    ],
};
