-- Tells the workers of the queue $1, on the channel $2, if a claim might find something.
SELECT pg_notify($2::text, $1::text) FROM {schema}.inbox_floor($1::text) floor
WHERE pg_notification_queue_usage() < 0.01 AND (
    EXISTS (SELECT FROM {schema}.inbox_turns WHERE queue = $1::text AND NOT is_successor AND added_in >= floor.new_rows)
    OR EXISTS (SELECT FROM {schema}.inbox_turns WHERE queue = $1::text AND is_successor AND added_in >= floor.successors)
    OR EXISTS (SELECT FROM unnest(floor.stragglers) straggler, unnest(ARRAY[false, true]) is_it, LATERAL (
        SELECT FROM {schema}.inbox_turns WHERE queue = $1::text AND is_successor = is_it AND added_in = straggler LIMIT 1) late)
    OR EXISTS (SELECT FROM unnest(ARRAY[0, 1]) claims, LATERAL (
        SELECT FROM {schema}.inbox
        WHERE queue = $1::text AND num_nonnulls(claimed_with) = claims AND available_at BETWEEN floor.timers AND now() LIMIT 1) due))
