//! The next value of a series, as the Network Weather Service has it: several simple predictors are each scored on a
//! sample before they see it, and the one that has erred least answers.

use std::collections::VecDeque;

const REMEMBERED: usize = 21;
/// What is left of a predictor's past error with each sample, so that a link that changes is followed.
const FADING: f64 = 0.9;

#[derive(Clone, Copy)]
enum Method {
    Last,
    Mean(usize),
    Median(usize),
    /// Without the highest and the lowest quarter.
    Trimmed(usize),
    /// With this gain.
    Smoothed(f64),
}

/// Of two that have erred alike, the earlier answers.
const METHODS: [(&str, Method); 8] = [
    ("median of 5", Method::Median(5)),
    ("median of 21", Method::Median(REMEMBERED)),
    ("trimmed mean of 12", Method::Trimmed(12)),
    ("mean of 21", Method::Mean(REMEMBERED)),
    ("smoothed at 0.1", Method::Smoothed(0.1)),
    ("smoothed at 0.3", Method::Smoothed(0.3)),
    ("smoothed at 0.6", Method::Smoothed(0.6)),
    ("last value", Method::Last),
];

#[derive(Clone, Debug, Default)]
pub struct Forecaster {
    /// The newest first.
    recent: VecDeque<f64>,
    /// For each method: what it predicts, and its faded sum of errors, each as a part of the sample.
    methods: [(f64, f64); METHODS.len()],
    /// The faded count of those errors.
    weight: f64,
    samples: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub value: u64,
    pub method: &'static str,
    /// Its mean error so far, as a part of the samples. `None` before it has been tried.
    pub error: Option<f64>,
    pub samples: u64,
}

impl Forecaster {
    pub fn add(&mut self, sample: u64) {
        let (sample, is_first) = (sample as f64, self.samples == 0);
        self.recent.truncate(REMEMBERED - 1);
        self.recent.push_front(sample);
        let sorted = |count: usize| {
            let mut values: Vec<_> = self.recent.iter().copied().take(count).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let mean = |values: &[f64], trim: usize| {
            values[trim..values.len() - trim].iter().sum::<f64>() / (values.len() - 2 * trim) as f64
        };
        for ((_, method), (predicted, error)) in METHODS.iter().zip(&mut self.methods) {
            if is_first {
                *predicted = sample;
            }
            *error = *error * FADING + (*predicted - sample).abs() / sample.max(*predicted).max(1.0);
            let seen = |count: usize| count.min(self.recent.len());
            *predicted = match *method {
                Method::Last => sample,
                Method::Mean(count) => mean(&sorted(count), 0),
                Method::Median(count) => mean(&sorted(count), (seen(count) - 1) / 2),
                Method::Trimmed(count) => mean(&sorted(count), seen(count) / 4),
                Method::Smoothed(gain) => *predicted + gain * (sample - *predicted),
            };
        }
        self.weight = if is_first { 0.0 } else { self.weight * FADING + 1.0 };
        self.samples += 1;
    }

    pub fn predict(&self) -> Option<Prediction> {
        let methods = METHODS.iter().zip(self.methods).filter(|_| self.samples > 0);
        let ((method, _), (value, error)) = methods.min_by(|one, other| one.1.1.total_cmp(&other.1.1))?;
        let error = (self.weight > 0.0).then(|| error / self.weight);
        Some(Prediction { value: value.round() as u64, method, error, samples: self.samples })
    }
}
