// What can go wrong in a call.

/** A call has failed. Its message is the server's, which says what to do about it. */
export class AirlockError extends Error {
  /** If a command was under way, its id for Sandbox.process. It may still be running. */
  processId = "";

  constructor(
    message: string,
    /** The cause for programs, such as "SANDBOX_NOT_FOUND". It is empty if the server gave none. */
    readonly reason = "",
    /** Whether the call may have had an effect. */
    public outcomeUnknown = false,
  ) {
    super(message);
    this.name = new.target.name;
  }
}

/** The request itself is wrong. */
export class InvalidArgumentError extends AirlockError {}
/** The key is missing, unknown or revoked. */
export class AuthenticationError extends AirlockError {}
/** The key is not good for this call. */
export class ForbiddenError extends AirlockError {}
/** There is no such sandbox, file or other object. */
export class NotFoundError extends AirlockError {}
/** The name is taken. */
export class AlreadyExistsError extends AirlockError {}
/** The object is in no state for this call, or left that state during it. */
export class ConflictError extends AirlockError {}
/** A quota, a rate, a disk or the fleet has no room. */
export class LimitError extends AirlockError {}
/** The server did not answer, or could not finish, for as long as the call was retried. */
export class UnavailableError extends AirlockError {}

// By gRPC's status code, which the JSON of an error has.
const classes: Record<number, typeof AirlockError> = {
  3: InvalidArgumentError,
  5: NotFoundError,
  6: AlreadyExistsError,
  7: ForbiddenError,
  8: LimitError,
  9: ConflictError,
  10: ConflictError,
  11: InvalidArgumentError,
  14: UnavailableError,
  16: AuthenticationError,
};

/** A google.rpc.Status. */
export interface Status {
  code: number;
  message: string;
  details: { reason?: string; metadata?: { outcome?: string } }[];
}

export function fromStatus(status: Status): AirlockError {
  const info = status.details.find((detail) => detail.reason);
  return new (classes[status.code] ?? AirlockError)(status.message, info?.reason, info?.metadata?.outcome !== "refused");
}

/** Whether an error is the server's, with that reason. */
export function hasReason(error: unknown, reason: string): boolean {
  return error instanceof AirlockError && error.reason === reason;
}
