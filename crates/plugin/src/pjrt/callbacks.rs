//! Runs JAX's send and receive callbacks, on which `jax.debug.print` rests on a TPU, when the server asks.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tpud_api::{
    LARGEST_PAYLOAD_BYTES, Pipe,
    error::{Code, Error, Result, error, fail},
    stream::{Callback, CallbackAnswer, PipeKind, callback::Kind},
};
use tpud_pjrt as sys;
use tpud_pjrt::{CallbackError, CallbackInfo, Handle, PJRT_Chunk, RecvCallback, SendCallback, borrow_array};

use super::{destroy, error_handle, event::Event, give};
use crate::{
    process::{self, RUNTIME},
    remote::Pending,
    transport::{Reader, Transport},
};

/// The callbacks of one launch, by device. JAX frees them when its event is ready, so that waits until this is dropped.
pub struct Execution {
    sends: Vec<Vec<CallbackInfo<SendCallback>>>,
    recvs: Vec<Vec<CallbackInfo<RecvCallback>>>,
    ending: OnceLock<(Arc<Event>, Result<()>)>,
}

// SAFETY: PJRT's callbacks may run on any thread.
unsafe impl Send for Execution {}
// SAFETY: as above.
unsafe impl Sync for Execution {}

impl Execution {
    /// `None` if there are no callbacks.
    ///
    /// # Safety
    /// The options must have lists for that many devices.
    pub unsafe fn new(options: &sys::PJRT_ExecuteOptions, devices: usize) -> Option<Self> {
        unsafe fn copy<T: Clone>(lists: *const *const T, devices: usize, each: usize) -> Vec<Vec<T>> {
            // SAFETY: as the caller promised.
            let lists = unsafe { borrow_array(lists, if each == 0 { 0 } else { devices }) };
            // SAFETY: as above.
            lists.iter().map(|&list| unsafe { borrow_array(list, each) }.to_vec()).collect()
        }
        (options.num_send_ops + options.num_recv_ops > 0).then(|| Self {
            // SAFETY: as the caller promised.
            sends: unsafe { copy(options.send_callbacks, devices, options.num_send_ops) },
            // SAFETY: as above.
            recvs: unsafe { copy(options.recv_callbacks, devices, options.num_recv_ops) },
            ending: OnceLock::new(),
        })
    }

    /// To send on and to receive on. Every device has the same.
    pub fn channels(&self) -> (Vec<i64>, Vec<i64>) {
        fn of<F>(lists: &[Vec<CallbackInfo<F>>]) -> Vec<i64> {
            lists.first().into_iter().flatten().map(|info| info.channel_id).collect()
        }
        (of(&self.sends), of(&self.recvs))
    }

    fn run(&self, asked: Callback, answer: Answer) -> Option<()> {
        fn find<F: Copy>(lists: &[Vec<CallbackInfo<F>>], asked: &Callback) -> Option<CallbackInfo<F>> {
            lists.get(asked.device as usize)?.iter().find(|info| info.channel_id == asked.channel).copied()
        }
        let total_bytes = asked.total_bytes as usize;
        match asked.kind.as_ref()? {
            Kind::Sent(sent) => {
                let (info, mut chunk) = (find(&self.sends, &asked)?, PJRT_Chunk::new(sent.data.to_vec()));
                let make_error = make_error as CallbackError;
                // SAFETY: the callback lasts as long as we do, and takes the chunk.
                let failure = unsafe {
                    (info.callback)(&raw mut chunk, &raw const make_error, total_bytes, sent.is_last, info.user_arg)
                };
                // SAFETY: it is null, or from `make_error`.
                answer.send(unsafe { failure.cast::<Error>().as_ref() }.cloned().map_or(Ok(Vec::new()), Err));
                // SAFETY: it is ours, and is not used again.
                unsafe { destroy::<Error>(failure) };
            }
            &Kind::GranuleBytes(granule_bytes) => {
                let info = find(&self.recvs, &asked)?;
                let stream = DataStream { answer, total_bytes, granule_bytes, data: Mutex::default() };
                // SAFETY: the callback lasts as long as we do, and takes the stream.
                unsafe { (info.callback)(give(Arc::new(stream)), info.user_arg) };
            }
        }
        Some(())
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        if let Some((event, outcome)) = self.ending.take() {
            event.set(outcome);
        }
    }
}

unsafe extern "C" fn make_error(code: i32, message: *const u8, size: usize) -> Handle {
    // SAFETY: the message has that many bytes.
    error_handle(Err(Error::new(Code(code), String::from_utf8_lossy(unsafe { borrow_array(message, size) }))))
}

/// A program waits for it, so one that is dropped unsent is sent as a failure.
struct Answer {
    id: u64,
    pipe: Mutex<Option<Arc<Pipe>>>,
}

impl Answer {
    fn send(&self, outcome: Result<Vec<u8>>) {
        let Some(pipe) = self.pipe.lock().take() else { return };
        let answer = match outcome {
            Ok(data) => CallbackAnswer { id: self.id, failure: None, data: data.into() },
            Err(error) => CallbackAnswer { id: self.id, failure: Some(error.into()), data: Bytes::new() },
        };
        pipe.write_message(&answer, Bytes::new());
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.send(Err(error!(ABORTED, "the callback has given no answer")));
    }
}

/// What a receive callback fills.
struct DataStream {
    answer: Answer,
    total_bytes: usize,
    granule_bytes: u64,
    data: Mutex<Vec<u8>>,
}

impl DataStream {
    fn add(&self, chunk: &[u8]) -> Result<()> {
        let mut data = self.data.lock();
        if data.len() + chunk.len() > self.total_bytes.min(LARGEST_PAYLOAD_BYTES) {
            fail!(INVALID_ARGUMENT, "a callback has returned more than its program expects, or than 1 GiB");
        }
        data.extend_from_slice(chunk);
        if data.len() == self.total_bytes {
            self.answer.send(Ok(data.clone()));
        }
        Ok(())
    }
}

/// The launches that may still call back.
#[derive(Default)]
pub struct Callbacks {
    executions: Mutex<FxHashMap<u64, Arc<Execution>>>,
    pipe: OnceLock<Arc<Pipe>>,
}

impl Callbacks {
    /// Returns what to do with the launch's reply.
    pub fn expect(
        self: &Arc<Self>,
        transport: &Arc<Transport>,
        id: u64,
        execution: Execution,
        event: Arc<Event>,
    ) -> Pending {
        self.pipe.get_or_init(|| {
            let pipe = transport.open(PipeKind::Callbacks);
            RUNTIME.spawn(self.clone().serve(pipe.clone()));
            pipe
        });
        self.executions.lock().insert(id, Arc::new(execution));
        let this = self.clone();
        Pending::new(move |reply| {
            let execution = this.executions.lock().remove(&id);
            if let Some(execution) = execution {
                _ = execution.ending.set((event, reply.map(drop)));
            }
        })
    }

    /// When the pipe closes, so does the one for commands, which tells JAX.
    async fn serve(self: Arc<Self>, pipe: Arc<Pipe>) {
        let mut reader = Reader::new(pipe.clone());
        while let Ok(asked) = reader.message::<Callback>().await
            && !process::is_exiting()
        {
            let answer = Answer { id: asked.id, pipe: Mutex::new(Some(pipe.clone())) };
            let execution = self.executions.lock().get(&asked.execution).cloned();
            // They run Python, which may take any time.
            tokio::task::spawn_blocking(move || execution?.run(asked, answer));
        }
    }
}

serve! {
    PJRT_CopyToDeviceStream_TotalBytes_Args(call, stream: DataStream) { call.total_bytes = stream.total_bytes as i64 }
    PJRT_CopyToDeviceStream_GranuleSize_Args(call, stream: DataStream) {
        call.granule_size_in_bytes = stream.granule_bytes as i64
    }
    PJRT_CopyToDeviceStream_CurrentBytes_Args(call, stream: DataStream) { call.current_bytes = stream.data.lock().len() as i64 }
    PJRT_CopyToDeviceStream_AddChunk_Args(call, stream: DataStream) {
        // SAFETY: the caller gives the chunk away.
        call.transfer_complete = Event::ready(stream.add(&unsafe { PJRT_Chunk::take(call.chunk) }))
    }
    PJRT_CopyToDeviceStream_Destroy_Args(call) {
        // SAFETY: the caller gives it up.
        unsafe { destroy::<DataStream>(call.stream) }
    }
}
