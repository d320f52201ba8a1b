//! A parameter server: an actor holds a linear model, and tasks train it, each on its own data.
//!
//! If the actor's worker dies, the actor comes back on another with every update applied once.

use dista::{Client, Result, Runtime};

type Vector = [f64; 3];

/// What the training should find.
const TRUTH: Vector = [2.0, -3.0, 0.5];
const LEARNING_RATE: f64 = 0.3;

#[derive(serde::Serialize, serde::Deserialize)]
struct Model {
    weights: Vector,
    updates: u64,
}

#[dista::actor]
impl Model {
    fn new() -> Self {
        Self {
            weights: Vector::default(),
            updates: 0,
        }
    }

    /// Takes a step downhill, and returns the new weights.
    fn update(&mut self, gradient: Vector) -> Vector {
        for (weight, slope) in self.weights.iter_mut().zip(gradient) {
            *weight -= LEARNING_RATE * slope;
        }
        self.updates += 1;
        self.weights
    }

    fn weights(&self) -> Vector {
        self.weights
    }

    fn updates(&self) -> u64 {
        self.updates
    }
}

#[dista::task]
fn train(client: &Client, model: ModelHandle, shard: u64, steps: u32) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(shard);
    let samples: Vec<Vector> = (0..100)
        .map(|_| std::array::from_fn(|_| 2.0 * random.f64() - 1.0))
        .collect();
    let mut weights = client.get(&model.weights(client))?;
    for _ in 0..steps {
        weights = client.get(&model.update(client, gradient(&weights, &samples)))?;
    }
    Ok(())
}

/// Of half the mean squared error.
fn gradient(weights: &Vector, samples: &[Vector]) -> Vector {
    let error = |sample: &Vector| dot(weights, sample) - dot(&TRUTH, sample);
    std::array::from_fn(|axis| {
        samples
            .iter()
            .map(|sample| error(sample) * sample[axis])
            .sum::<f64>()
            / samples.len() as f64
    })
}

fn dot(a: &Vector, b: &Vector) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn main() -> Result<()> {
    let rt = Runtime::start()?;
    let model = ModelHandle::new(&rt.with_checkpoint_every(100));
    let trainers: Vec<_> = (0..4u64)
        .map(|shard| train::remote(&rt, model, shard, 100))
        .collect();
    rt.get_all(&trainers)?;

    let (weights, updates) = (rt.get(&model.weights(&rt))?, rt.get(&model.updates(&rt))?);
    println!("weights {weights:.2?} after {updates} updates");
    Ok(())
}
