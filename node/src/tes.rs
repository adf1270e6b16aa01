//! The Task Execution Service (TES) of GA4GH, version 1.1. A *task* is a row of *executors*, each a command in an image, with the files
//! that they read and write. Each executor runs as one job. `api/tes` has the routes and takes each task through its steps,
//! and `cli/staging` is the part that runs with the user's rights.

pub(crate) mod document;
mod layout;
pub(crate) mod outputs;
mod resources;
pub(crate) mod staging;
pub(crate) mod storage;
mod tasks;

pub(crate) use self::layout::{check, folders, mirrored, places, selection};
pub(crate) use self::resources::{PARAMETERS, job_with, sift_parameters};
pub(crate) use self::tasks::{Head, Owner, Record, Tasks};
