//! Makes the model of the README: a small network that reads a digit from an 8 by 8 picture.
//!
//! It is trained on a font of ten glyphs, shifted and speckled, and is saved beside one picture.
//!
//!     cargo run --release --example digits
//!     cargo run --release -- run examples/digits/model.tkg --inputs examples/digits

use std::path::Path;

use tensorkiln::{DType, Options, Result, Tensor, Tree, flatten, jit, jit_with, map_tensors};

const FONT: [&str; 7] = [
    " ###    #    ###  ####     #  #####  ###  #####  ###   ###  ",
    "#   #  ##   #   #     #   ##  #     #         # #   # #   # ",
    "#   #   #       #     #  # #  ####  #        #  #   # #   # ",
    "#   #   #      #   ###  #  #      # ####    #    ###   #### ",
    "#   #   #     #       # #####     # #   #  #    #   #     # ",
    "#   #   #    #        #    #  #   # #   #  #    #   #     # ",
    " ###   ###  ##### ####     #   ###   ###   #     ###   ###  ",
];
/// Ten digits, each at two heights and four distances from the left.
const PICTURES: usize = 80;
const HIDDEN: usize = 48;

#[derive(Clone, Tree)]
struct Network {
    first: Tensor,
    bias: Tensor,
    second: Tensor,
}

impl Network {
    fn scores(&self, pictures: &Tensor) -> Tensor {
        (pictures.flatten_from(1).matmul(&self.first) + &self.bias).relu().matmul(&self.second)
    }
}

/// Every picture, with a speck flipped at about one pixel in thirty. Picture `k` shows `k % 10`.
fn pictures(seed: u64) -> Result<Tensor> {
    let mut pixels = vec![0.0f32; PICTURES * 64];
    for (picture, pixels) in pixels.chunks_mut(64).enumerate() {
        let (digit, top, left) = (picture % 10, picture / 40, picture / 10 % 4);
        for (row, line) in FONT.iter().enumerate() {
            for (column, mark) in line[6 * digit..][..5].chars().enumerate() {
                pixels[8 * (top + row) + left + column] = f32::from(mark == '#');
            }
        }
    }
    let specks = Tensor::uniform(&[PICTURES, 8, 8], seed).lt(0.033).cast(DType::F32);
    Ok((Tensor::from_vec(pixels, &[PICTURES, 8, 8])? - specks).abs())
}

fn main() -> Result<()> {
    let step = tensorkiln::try_jit(|(network, pictures): &(Network, Tensor)| {
        let wanted = (Tensor::arange(PICTURES) % 10).one_hot(10, DType::F32);
        let loss = -(network.scores(pictures).log_softmax(-1) * wanted).sum(-1).mean_all();
        let gradient = loss.grad(network);
        let mut slopes = flatten(&gradient).into_iter();
        map_tensors(network, |weight| {
            slopes.next().map_or(weight.clone(), |slope| weight - slope * 0.3)
        })
    });
    let mut network = Network {
        first: Tensor::normal(&[64, HIDDEN], 1) / 8,
        bias: Tensor::zeros([HIDDEN], DType::F32),
        second: Tensor::normal(&[HIDDEN, 10], 2) / 8,
    };
    for seed in 1..=2000 {
        network = step.call(&(network, pictures(seed)?))?;
    }

    #[derive(Tree)]
    struct Picture {
        picture: Tensor,
    }
    #[derive(Tree)]
    struct Answer {
        digit: Tensor,
        probability: Tensor,
    }
    let read = move |Picture { picture }: &Picture| {
        let probabilities = network.scores(picture).softmax(-1);
        Answer { digit: probabilities.argmax(-1), probability: probabilities.max(-1) }
    };
    let (read, unseen) =
        (jit_with(read, Options::new().symbolic("picture", 0, "batch")), pictures(0)?);
    let digits = read.call(&Picture { picture: unseen.clone() })?.digit;
    let count =
        jit(|digits: &Tensor| digits.eq(Tensor::arange(PICTURES) % 10).cast(DType::I32).sum_all());
    println!("{} of {PICTURES} pictures with new specks are read right", count.call(&digits)?);

    let (folder, seven) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/digits"), unseen.slice(0, 17..18));
    for row in seven.as_slice::<f32>()?.chunks(8) {
        println!(
            "{}",
            String::from_iter(row.iter().map(|&pixel| if pixel > 0.0 { '#' } else { '.' }))
        );
    }
    std::fs::create_dir_all(&folder)?;
    let header =
        format!("{:117}\n", "{'descr': '<f4', 'fortran_order': False, 'shape': (1, 8, 8)}");
    std::fs::write(
        folder.join("picture.npy"),
        [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), seven.view()?.bytes()].concat(),
    )?;
    read.take_graph()?.save(folder.join("model.tkg"))
}
