// A realtime agent of the OpenAI Agents SDK, over WebRTC. With a bundler, import these three
// from "@openai/agents-realtime".
const { RealtimeAgent, RealtimeSession, tool } = OpenAIAgentsRealtime;

const $ = (id) => document.getElementById(id);

const getTime = tool({
  name: "get_time",
  description: "The current time in a time zone, such as Europe/Oslo.",
  parameters: {
    type: "object",
    properties: { timeZone: { type: "string" } },
    required: ["timeZone"],
    additionalProperties: false,
  },
  execute: ({ timeZone }) => new Date().toLocaleTimeString("en", { timeZone, timeZoneName: "short" }),
});
const agent = new RealtimeAgent({ name: "Assistant", instructions: "You are a helpful assistant.", tools: [getTime] });
const session = new RealtimeSession(agent, { tracingDisabled: true });

function lineOf(item) {
  if (item.type === "function_call") return `${item.name}(${item.arguments}): ${item.output ?? "…"}`;
  return `${item.role}: ${item.content.map((part) => part.transcript ?? part.text ?? "…").join(" ")}`;
}

function showError(error) {
  $("error").textContent = error.error?.message ?? error.message ?? String(error);
}

session.on("history_updated", (history) => {
  $("history").replaceChildren(...history.map((item) => Object.assign(document.createElement("li"), { textContent: lineOf(item) })));
});
session.on("error", ({ error }) => showError(error));
session.transport.on("connection_change", (status) => {
  $("call").disabled = status !== "disconnected";
  $("hang-up").disabled = status === "disconnected";
  $("interrupt").disabled = status !== "connected";
});

async function call() {
  $("error").textContent = "";
  const reply = await fetch("token", { method: "POST" });
  if (!reply.ok) throw new Error(await reply.text());
  const { url, apiKey } = await reply.json();
  await session.connect({ url, apiKey });
}

$("call").onclick = () => call().catch(showError);
$("interrupt").onclick = () => session.interrupt();
$("hang-up").onclick = () => session.close();
