//! The command line of `run`.

use std::ffi::OsString;
use std::time::Duration;

use super::affinity::Binding;

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..))]
    pub ranks: u16,
    /// How long ranks may run after a termination signal or a rank's failure, and their child
    /// processes after the last rank has exited: seconds, or a duration such as 5m
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_grace_period)]
    pub grace_period: Duration,
    /// Which cores each rank may run on
    #[arg(long, value_name = "POLICY", default_value = "auto", ignore_case = true)]
    pub bind_to: Binding,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

fn parse_grace_period(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase();
    if matches!(text.as_str(), "inf" | "infinity" | "never") {
        return Ok(Duration::MAX);
    }
    humantime::parse_duration(&text)
        .or_else(|_| humantime::parse_duration(&format!("0{text}s")))
        .map_err(|_| "expected seconds, a duration such as 500ms or 5m, or inf")
}
