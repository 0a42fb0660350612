//! The matrices of Winograd's F(2x2, 3x3) and F(4x4, 3x3).

/// The matrices of one variant, row by row. Each is applied along both axes.
pub struct Transforms {
    pub input: &'static [&'static [f32]],
    pub filter: &'static [[f64; 3]],
    pub output: &'static [&'static [f32]],
    /// Undoes `filter`: each tap as a sum of transformed positions, with their factors.
    taps: [&'static [(usize, f32)]; 3],
}

impl Transforms {
    /// For output tiles of side 2, or else 4. The points are 0, 1, -1, then 2, -2, and infinity.
    pub fn for_tile(tile: usize) -> Self {
        if tile == 2 {
            return Self {
                input: &[
                    &[1., 0., -1., 0.],
                    &[0., 1., 1., 0.],
                    &[0., -1., 1., 0.],
                    &[0., -1., 0., 1.],
                ],
                filter: &[[1., 0., 0.], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0., 0., 1.]],
                output: &[&[1., 1., 1., 0.], &[0., 1., -1., 1.]],
                taps: [&[(0, 1.)], &[(1, 1.), (2, -1.)], &[(3, 1.)]],
            };
        }
        Self {
            input: &[
                &[4., 0., -5., 0., 1., 0.],
                &[0., -4., -4., 1., 1., 0.],
                &[0., 4., -4., -1., 1., 0.],
                &[0., -2., -1., 2., 1., 0.],
                &[0., 2., -1., -2., 1., 0.],
                &[0., 4., 0., -5., 0., 1.],
            ],
            filter: &[
                [1. / 4., 0., 0.],
                [-1. / 6., -1. / 6., -1. / 6.],
                [-1. / 6., 1. / 6., -1. / 6.],
                [1. / 24., 1. / 12., 1. / 6.],
                [1. / 24., -1. / 12., 1. / 6.],
                [0., 0., 1.],
            ],
            output: &[
                &[1., 1., 1., 1., 1., 0.],
                &[0., 1., -1., 2., -2., 0.],
                &[0., 1., 1., 4., 4., 0.],
                &[0., 1., -1., 8., -8., 1.],
            ],
            taps: [&[(0, 4.)], &[(2, 3.), (1, -3.)], &[(5, 1.)]],
        }
    }

    /// The transformed positions, with their factors, whose sum is one of the nine taps.
    pub fn terms_of(&self, tap: usize) -> impl Iterator<Item = (usize, f32)> {
        self.taps[tap / 3].iter().flat_map(move |&(row, down)| {
            let across = self.taps[tap % 3].iter();
            across.map(move |&(column, factor)| (row * self.filter.len() + column, down * factor))
        })
    }
}
