// The microphone and the camera.

import { $ } from "./page.js";

export const INPUT_RATE_HZ = 16000;
export const CHUNK_MS = 40;

async function openDevice(name, constraints) {
  if (!navigator.mediaDevices) {
    throw new Error(`Browsers allow the ${name} only over HTTPS or on localhost. Open this page that way.`);
  }
  try {
    return await navigator.mediaDevices.getUserMedia(constraints);
  } catch (error) {
    const reasons = {
      NotAllowedError: `The ${name} is blocked. Allow it in the site settings beside the address bar, then try again.`,
      NotFoundError: `No ${name} was found. Connect one, then try again.`,
      NotReadableError: `The ${name} could not be opened. Another program may be using it.`,
    };
    throw new Error(reasons[error.name] ?? `The ${name} could not be opened: ${error.message}`);
  }
}

/** Calls `onChunk` as `capture` does. Returns the track, and a function that closes it. */
export async function openMicrophone(onChunk, onLost) {
  const stream = await openDevice("microphone", {
    audio: { channelCount: 1, echoCancellation: true, noiseSuppression: true, autoGainControl: true },
  });
  const endCapture = await capture(stream, onChunk);
  const [track] = stream.getTracks();
  track.onended = onLost;
  const close = () => {
    endCapture();
    track.stop();
  };
  return { track, close };
}

/** Calls `onChunk` with an Int16Array every CHUNK_MS. Returns a function that ends that. */
export async function capture(stream, onChunk) {
  // At the device's own rate: not every browser connects a microphone to a context at another.
  const context = new AudioContext();
  await context.audioWorklet.addModule("capture-worklet.js");
  const lowPass = () => new BiquadFilterNode(context, { frequency: 0.44 * INPUT_RATE_HZ, Q: -1 });
  const worklet = new AudioWorkletNode(context, "capture", {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
    processorOptions: { rateHz: INPUT_RATE_HZ, chunkSamples: (INPUT_RATE_HZ * CHUNK_MS) / 1000 },
  });
  worklet.port.onmessage = ({ data }) => onChunk(data);
  const source = context.createMediaStreamSource(stream);
  source.connect(lowPass()).connect(lowPass()).connect(lowPass()).connect(worklet);
  return () => {
    worklet.port.onmessage = null;
    source.disconnect();
    context.close();
  };
}

/** Makes the camera follow its checkbox. */
export async function updateCamera() {
  const video = $("preview");
  const stream = $("camera").checked ? await openDevice("camera", { video: { width: 640 } }) : null;
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = stream;
  video.hidden = !stream;
  // It may have been unticked while the browser was asking.
  if (stream) await ($("camera").checked ? video.play() : updateCamera());
}

/** The current picture as base64 JPEG, scaled down to fit `maxBytes`, or null while the camera is off. */
export function cameraFrame(maxBytes = Infinity) {
  const video = $("preview");
  if (!video.srcObject) return null;
  for (let { videoWidth: width, videoHeight: height } = video; width >= 1 && height >= 1; width *= 0.8, height *= 0.8) {
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").drawImage(video, 0, 0, width, height);
    const frame = canvas.toDataURL("image/jpeg", 0.7).split(",")[1];
    if (frame.length <= maxBytes) return frame;
  }
  return null;
}
