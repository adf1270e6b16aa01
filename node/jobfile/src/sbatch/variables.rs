//! The environment variables that `sbatch` reads as options.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use intertie_slurm_syntax::options::{Kind, SBATCH};

use super::component::ComponentOptions;
use super::notes::Place;
use crate::text;

/// Each variable is named after its option, unless the option follows it. Of two that disagree, the later one wins.
const VARIABLES: &str = "SBATCH_ACCOUNT SBATCH_ACCTG_FREQ SBATCH_ARRAY_INX=array SBATCH_BATCH SBATCH_BURST_BUFFER=bb \
    SBATCH_CLUSTER_CONSTRAINT SBATCH_CLUSTERS SLURM_CLUSTERS SBATCH_CONSOLIDATE_SEGMENTS SBATCH_CONSTRAINT SBATCH_CONTAINER \
    SBATCH_CONTAINER_ID SBATCH_CONTAINER_TYPE SBATCH_CORE_SPEC SBATCH_CPU_FREQ_REQ=cpu-freq SBATCH_CPUS_PER_GPU \
    SBATCH_DEBUG=verbose SBATCH_DELAY_BOOT SBATCH_DISTRIBUTION SBATCH_ERROR SBATCH_EXCLUSIVE SBATCH_EXPORT \
    SBATCH_GET_USER_ENV SBATCH_GPU_BIND SBATCH_GPU_FREQ SBATCH_GPUS SBATCH_GPUS_PER_NODE SBATCH_GPUS_PER_SOCKET \
    SBATCH_GPUS_PER_TASK SBATCH_GRES SBATCH_GRES_FLAGS SLURM_HINT SBATCH_HINT SBATCH_IGNORE_PBS SBATCH_INPUT SBATCH_JOB_NAME \
    SBATCH_MEM_BIND SBATCH_MEM_PER_CPU SBATCH_MEM_PER_GPU SBATCH_MEM_PER_NODE=mem SBATCH_NETWORK SBATCH_NO_KILL \
    SBATCH_NO_REQUEUE SBATCH_OPEN_MODE SBATCH_OUTPUT SBATCH_OVERCOMMIT SBATCH_PARTITION SBATCH_POWER SBATCH_PROFILE \
    SBATCH_QOS SBATCH_REQ_SWITCH=switches SBATCH_REQUEUE SBATCH_RESERVATION SBATCH_SEGMENT_SIZE=segment SBATCH_SIGNAL \
    SBATCH_SPREAD_JOB SBATCH_SPREAD_SEGMENTS SBATCH_THREAD_SPEC SBATCH_THREADS_PER_CORE SBATCH_TIMELIMIT=time \
    SBATCH_TRES_BIND SBATCH_TRES_PER_TASK SBATCH_USE_MIN_NODES SBATCH_WAIT SBATCH_WAIT4SWITCH=switches \
    SBATCH_WAIT_ALL_NODES SBATCH_WCKEY";

/// Each variable, with the long name of its option.
pub(super) fn all() -> impl Iterator<Item = (&'static str, String)> {
    VARIABLES.split(' ').map(|entry| match entry.split_once('=') {
        Some((variable, option)) => (variable, option.into()),
        None => (entry, entry.split('_').skip(1).collect::<Vec<_>>().join("-").to_ascii_lowercase()),
    })
}

pub(super) fn apply(environment: &[(OsString, OsString)], component: &mut ComponentOptions) {
    for (variable, option) in all() {
        let Some((_, value)) = environment.iter().find(|(name, _)| name == variable) else { continue };
        let (value, place) = (text::keep(value.as_bytes()), Place::Variable(variable));
        // --requeue took no value before Slurm 25.11, and its variable is still written as a switch.
        let is_switch = SBATCH.entries().any(|entry| entry.name == option && entry.kind == Kind::Flag)
            || (option == "requeue" && !value.eq_ignore_ascii_case("expedite"));
        let is_on = value.is_empty()
            || value.eq_ignore_ascii_case("yes")
            || value.parse().is_ok_and(|number: i64| number != 0);
        match (is_switch, is_on) {
            (false, _) => component.set(&option, &value, place),
            (true, true) => component.set(&option, "", place),
            (true, false) => component.unset(&option),
        }
    }
}
