//! Orders and starts a call that a dependent crate composes of blocking steps.

use std::sync::Arc;

use hetu_control::Direction;
use hetu_core::Result;
use hetu_core::device::{Event, Stream};
use hetu_core::memory::Span;

use super::asynchronous::validate_async_call;
use crate::communicator::Communicator;
use crate::request::{self, Footprint, IssuedWork, Request};

pub enum CustomCallKind {
    Collective,
    Messages { directions: &'static [Direction], peer: usize, tag: u32 },
}

/// What the call uses. It writes only to memory that it allocates.
pub struct CustomCall<'a> {
    pub comm: &'a Arc<Communicator>,
    pub kind: CustomCallKind,
    pub inputs: Vec<Span<'a>>,
    pub stream: Option<Stream>,
}

impl CustomCall<'_> {
    /// Orders the call, which is about to block, after the requests that it depends on.
    pub fn wait_for_dependencies(&self) -> Result<()> {
        if !request::has_pending_requests() {
            return Ok(());
        }
        request::wait_for_dependencies(|| self.create_footprint(), self.stream.as_slice())
    }

    /// Starts `run` as a request. On a GPU it gets an auxiliary stream, which it must synchronize.
    pub fn start(
        &self,
        run: impl FnOnce(Option<Stream>) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Request>> {
        validate_async_call(self.comm, self.stream)?;
        let event = self.stream.map(Event::record_new).transpose()?;
        let gpu_start = self.stream.zip(event);
        let task = move |request: &Arc<Request>| {
            let Some((stream, event)) = gpu_start else { return run(None).map(|()| None) };
            let work = request.issue_gpu_work(stream, &[event], |stream| run(Some(stream)))?;
            // After an error, the stream may still use the inputs.
            Ok(matches!(work, IssuedWork::Gpu(_, Err(_))).then_some(work))
        };
        Ok(Request::start(self.create_footprint(), Box::new(task), false))
    }

    fn create_footprint(&self) -> Footprint {
        let (mut footprint, group) = (Footprint::default(), self.comm.group());
        match self.kind {
            CustomCallKind::Collective => footprint.add_call(group, None, self.stream),
            // They wait for the peer, and so must not delay the communicator's other GPU calls.
            CustomCallKind::Messages { directions, peer, tag } => {
                for &direction in directions {
                    footprint.add_message(
                        group,
                        direction,
                        peer,
                        self.stream.is_none().then_some(tag),
                    );
                }
            }
        }
        for &input in self.inputs.iter().filter(|input| !input.is_empty()) {
            footprint.add_region(input.into(), false);
        }
        footprint
    }
}
