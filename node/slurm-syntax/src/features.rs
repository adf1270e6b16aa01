//! Slurm's features and kinds of GPU, as the attributes of a pool.

use intertie_protocol::Name;

/// Returns the attribute that stands for one of Slurm's features.
pub fn attribute(feature: &str) -> Option<Name> {
    let plain =
        |c: char| if c.is_ascii_alphanumeric() || "-.".contains(c) { c.to_ascii_lowercase() } else { '_' };
    feature.chars().map(plain).collect::<String>().parse().ok()
}

pub fn gpu_attribute(kind: &str) -> Option<Name> {
    attribute(&format!("gpu.{kind}"))
}
