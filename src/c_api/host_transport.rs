//! Presents a `hetu_host_transport` as a factory of links.

use std::ffi::c_void;
use std::net::IpAddr;
use std::sync::Arc;

use hetu_control::{Direction, Link, LinkFactory, TransferHandle};
use hetu_core::Result;

use super::config_types::hetu_host_transport;
use super::rendezvous::{check_message, encode_string};

/// Calls a callback that [`CallbackFactory::validate`] has checked.
macro_rules! call {
    ($transport:expr, $name:ident($($argument:expr),*)) => {
        $transport.$name.expect("the callback has been validated")($($argument),*)
    };
}

/// Releases the transport's context on drop.
struct TransportOwner(hetu_host_transport);

// SAFETY: the contract of `hetu_host_transport` allows calls from any thread.
unsafe impl Send for TransportOwner {}
// SAFETY: it also allows concurrent calls.
unsafe impl Sync for TransportOwner {}

impl Drop for TransportOwner {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: no link remains, so this is the last use of the context.
            unsafe { release(self.0.context) };
        }
    }
}

pub struct CallbackFactory(Arc<TransportOwner>);

impl CallbackFactory {
    /// Takes ownership of the context of `transport`, also if a callback is null.
    ///
    /// # Safety
    /// The callbacks follow the contract of `hetu_host_transport`.
    pub unsafe fn new(transport: &hetu_host_transport) -> Result<Self> {
        let factory = Self(Arc::new(TransportOwner(*transport)));
        factory.validate().map(|()| factory)
    }

    fn validate(&self) -> Result<()> {
        let transport = &self.0.0;
        for (name, is_set) in [
            ("create_link", transport.create_link.is_some()),
            ("connect", transport.connect.is_some()),
            ("start_transfer", transport.start_transfer.is_some()),
            ("wait_transfer", transport.wait_transfer.is_some()),
            ("flush", transport.flush.is_some()),
            ("abort", transport.abort.is_some()),
            ("destroy_link", transport.destroy_link.is_some()),
        ] {
            ensure!(is_set, "transport.{name} is null, but only transport.release may be");
        }
        Ok(())
    }
}

impl LinkFactory for CallbackFactory {
    fn create_link(
        &self,
        id: u64,
        rank: usize,
        size: usize,
        own_ip: Option<IpAddr>,
    ) -> Result<Arc<dyn Link>, String> {
        let (transport, mut link) = (&self.0.0, std::ptr::null_mut());
        let (context, rank, size) = (transport.context, rank as i32, size as i32);
        let host = encode_string(&own_ip.map_or(String::new(), |ip| ip.to_string()));
        // SAFETY: the context is live, `host` is a C string, and the output is a local.
        unsafe {
            check_message(call!(
                transport,
                create_link(context, id, rank, size, host.as_ptr(), &mut link)
            ))
        }?;
        Ok(Arc::new(CallbackLink { owner: self.0.clone(), address: link as usize }))
    }
}

struct CallbackLink {
    owner: Arc<TransportOwner>,
    /// The result of `create_link`, which is live until this drops.
    address: usize,
}

impl CallbackLink {
    fn as_ptr(&self) -> *mut c_void {
        self.address as *mut c_void
    }
}

impl Link for CallbackLink {
    fn connect(&self) -> Result<(), String> {
        // SAFETY: the link is live.
        unsafe { check_message(call!(self.owner.0, connect(self.as_ptr()))) }
    }

    unsafe fn start_transfer(
        &self,
        direction: Direction,
        peer: usize,
        tag: i32,
        address: usize,
        len: usize,
    ) -> Result<TransferHandle, String> {
        let (link, data, mut transfer) = (self.as_ptr(), address as _, std::ptr::null_mut());
        let (is_send, peer) = ((direction == Direction::Send).into(), peer as i32);
        // SAFETY: the link is live, the caller keeps the data valid, and the output is a local.
        unsafe {
            check_message(call!(
                self.owner.0,
                start_transfer(link, is_send, peer, tag, data, len, &mut transfer)
            ))
        }?;
        Ok(TransferHandle(transfer as usize))
    }

    unsafe fn wait_transfer(&self, transfer: TransferHandle) -> Result<(), String> {
        // SAFETY: the link is live, and the consumed handle is one of its transfers.
        unsafe { check_message(call!(self.owner.0, wait_transfer(self.as_ptr(), transfer.0 as _))) }
    }

    fn flush(&self) -> Result<(), String> {
        // SAFETY: the link is live.
        unsafe { check_message(call!(self.owner.0, flush(self.as_ptr()))) }
    }

    fn abort(&self) {
        // SAFETY: the link is live.
        unsafe { call!(self.owner.0, abort(self.as_ptr())) }
    }
}

impl Drop for CallbackLink {
    fn drop(&mut self) {
        // SAFETY: the link is live, and no call on it is in progress.
        unsafe { call!(self.owner.0, destroy_link(self.as_ptr())) }
    }
}
