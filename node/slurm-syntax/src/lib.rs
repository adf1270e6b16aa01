//! Slurm's notations: lists of hosts and indices, constraints, the options of `sbatch` and `srun`, and patterns for file names.
//! The reader of job scripts, the runner's stand-in for `srun` and the Slurm backend all speak them.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod array;
pub mod constraint;
pub mod dependency;
pub mod export;
pub mod features;
pub mod hostlist;
pub mod indices;
pub mod options;
pub mod pattern;
pub mod series;
pub mod text;
