/**
 * Airlock's sandboxes, for TypeScript and JavaScript. It reads AIRLOCK_URL and AIRLOCK_API_KEY.
 *
 *     await using box = await Sandbox.create();
 *     console.log((await box.run("uname -r")).stdout);
 */
export { Api, type Input } from "./api.js";
export { Client, type ClientOptions } from "./client.js";
export { Egress } from "./egress.js";
export {
  AirlockError,
  AlreadyExistsError,
  AuthenticationError,
  ConflictError,
  ForbiddenError,
  InvalidArgumentError,
  LimitError,
  NotFoundError,
  UnavailableError,
} from "./errors.js";
export { Files, type FileInfo, type FileOptions, type ReadOptions } from "./files.js";
export type * as models from "./models.js";
export { Process, type WaitOptions } from "./processes.js";
export { CommandError, Result, type Output } from "./results.js";
export { Sandbox, type CommandOptions, type CreateOptions, type RunOptions } from "./sandbox.js";
export type { CallOptions } from "./transport.js";
export { Volume } from "./volumes.js";
