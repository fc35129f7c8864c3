// The microphone and the camera.

import { $ } from "./page.js";

export const INPUT_RATE_HZ = 16000;
const CHUNK_MS = 40;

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

/** Calls `onChunk` with an Int16Array every CHUNK_MS. Returns a function that closes it. */
export async function openMicrophone(onChunk, onLost) {
  const stream = await openDevice("microphone", {
    audio: { channelCount: 1, echoCancellation: true, noiseSuppression: true, autoGainControl: true },
  });
  // At the device's own rate: not every browser connects a microphone to a context at another.
  const context = new AudioContext();
  await context.audioWorklet.addModule("capture-worklet.js");
  const lowPass = () => new BiquadFilterNode(context, { frequency: 0.44 * INPUT_RATE_HZ, Q: -1 });
  const capture = new AudioWorkletNode(context, "capture", {
    numberOfOutputs: 0,
    channelCount: 1,
    channelCountMode: "explicit",
    processorOptions: { rateHz: INPUT_RATE_HZ, chunkSamples: (INPUT_RATE_HZ * CHUNK_MS) / 1000 },
  });
  capture.port.onmessage = ({ data }) => onChunk(data);
  const source = context.createMediaStreamSource(stream);
  source.connect(lowPass()).connect(lowPass()).connect(lowPass()).connect(capture);
  const [track] = stream.getTracks();
  track.onended = onLost;
  return () => {
    capture.port.onmessage = null;
    source.disconnect();
    track.stop();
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

/** The current picture as base64 JPEG, or null while the camera is off. */
export function cameraFrame() {
  const video = $("preview");
  if (!video.srcObject || !video.videoWidth) return null;
  const size = { width: video.videoWidth, height: video.videoHeight };
  const canvas = Object.assign(document.createElement("canvas"), size);
  canvas.getContext("2d").drawImage(video, 0, 0);
  return canvas.toDataURL("image/jpeg", 0.7).split(",")[1];
}
