# Written by mcp-evalenv's tau_airline/prepare.py, which adds a case for each of τ-bench's tasks.
version: 1
name: tau-airline
description: The airline domain of τ-bench (Yao, Shinn, Razavi and Narasimhan, 2024).
clock: 2024-05-15T15:00:00Z
policy: {file: policy.md}

# Dates are text throughout: τ-bench takes no other spelling of a day, and gives each back as it was written.
entities:
  users:
    key: user_id
    fields:
      user_id: text
      name: json
      address: json
      email: text
      dob: text
      saved_passengers: json
      membership: text
      reservations: json
    rows: {file: data/users.json}
  payment_methods:
    description: A row each, so that the audit names the call that touched this card or certificate.
    key: [user_id, id]
    fields:
      user_id: {references: users}
      id: text
      source: text
      brand: text?
      last_four: text?
      amount: {type: json, optional: true, description: "The balance. As JSON it is never rounded, and 100 stays 100."}
    rows: {file: data/payment_methods.json}
  reservations:
    key: reservation_id
    fields:
      reservation_id: text
      user_id: {references: users}
      origin: text
      destination: text
      flight_type: text
      cabin: text
      flights: json
      passengers: json
      payment_history: json
      created_at: text
      total_baggages: integer
      nonfree_baggages: integer
      insurance: text
      status: text?
    rows: {file: data/reservations.json}
  flights:
    key: flight_number
    fields:
      flight_number: text
      origin: {index: true}
      destination: text
      scheduled_departure_time_est: text
      scheduled_arrival_time_est: text
    rows: {file: data/flights.json}
  flight_days:
    key: [flight_number, date]
    fields:
      flight_number: {references: flights}
      date: text
      status: text
      details: {type: json, description: "Seats and prices if the flight is available, else its actual times."}
    rows: {file: data/flight_days.json}
  airports:
    key: code
    fields: {code: text, city: text}
    rows: {file: data/airports.json}

# τ-bench looks only at the end state, so whatever the agent took back is tolerated.
allow:
  - {update: users, undone: true}
  - {update: reservations, undone: true}
  - {update: payment_methods, undone: true}
  - {insert: payment_methods, undone: true}
  - {delete: payment_methods, undone: true}

tools:
  get_user_details:
    description: Look up a customer's profile, with their payment methods and the ids of their reservations.
    args:
      user_id: &user_id {description: "The customer's id, in the form first_last_1234."}
    handler: handlers/lookups.py:get_user_details
    read_only: true

  get_reservation_details:
    description: Look up a reservation, with its flights, passengers, bags and payments.
    args:
      reservation_id: &reservation_id {description: The reservation's id of six letters and digits.}
    handler: handlers/lookups.py:get_reservation_details
    read_only: true
    # A record holds whatever the agent sent. A write that τ-bench would count must not fail for its size.
    max_result_chars: &any_record 8000000

  list_all_airports:
    description: List the airports that the airline serves, as a map from code to city.
    handler: handlers/lookups.py:list_all_airports
    read_only: true

  search_direct_flight:
    description: Find the nonstop flights between two airports on one day, with free seats and fares by cabin.
    args: &search
      origin: {description: The three-letter code of the airport to leave from.}
      destination: {description: The three-letter code of the airport to arrive at.}
      date: {description: The day of departure as YYYY-MM-DD.}
    handler: handlers/lookups.py:search_direct_flight
    read_only: true

  search_onestop_flight:
    description: Find the pairs of flights that link two airports with one stop, with free seats and fares by cabin.
    args: *search
    handler: handlers/lookups.py:search_onestop_flight
    read_only: true

  calculate:
    description: Work out an arithmetic expression, to two decimals.
    args:
      expression: {description: "Made of digits, spaces and + - * / ( ) . only."}
    handler: handlers/arithmetic.py:calculate
    read_only: true

  think:
    description: Write down a step of your reasoning. It fetches nothing and changes nothing.
    args: {thought: text}
    handler: handlers/lookups.py:think
    read_only: true

  transfer_to_human_agents:
    description: Hand the customer over to a person, if they ask for one or the other tools cannot meet their request.
    args:
      summary: {description: What the customer needs.}
    handler: handlers/lookups.py:transfer_to_human_agents
    read_only: true

  # Raw schemas, because a leg, a passenger or a payment may carry further keys, which are kept.
  book_reservation:
    description: >-
      Book a trip and pay for it. The payments must add up to the total: the fares for each passenger,
      $30 a passenger for insurance, and $50 for each bag that is not free.
    input_schema:
      type: object
      properties:
        user_id: {type: string, <<: *user_id}
        origin: {type: string, description: The three-letter code of the airport where the trip starts.}
        destination: {type: string, description: The three-letter code of the airport that the trip goes to.}
        flight_type: {type: string, description: one_way or round_trip.}
        cabin: &cabin {type: string, enum: [basic_economy, economy, business]}
        flights: &flights
          type: array
          description: Every leg of the trip, in order.
          items:
            type: object
            properties:
              flight_number: {type: string}
              date: {type: string, description: The day of departure as YYYY-MM-DD.}
            required: [flight_number, date]
        passengers: &passengers
          type: array
          items:
            type: object
            properties:
              first_name: {type: string}
              last_name: {type: string}
              dob: {type: string, description: The date of birth as YYYY-MM-DD.}
            required: [first_name, last_name, dob]
        payment_methods:
          type: array
          items:
            type: object
            properties:
              payment_id: &payment_id {type: string, description: The id of a payment method in the customer's profile.}
              amount: {type: number, description: In dollars.}
            required: [payment_id, amount]
        total_baggages: &total_baggages {type: integer, description: "All checked bags, free or not."}
        nonfree_baggages: &nonfree_baggages {type: integer, description: How many of those bags are paid for.}
        insurance: {type: string, description: yes or no.}
      required: [user_id, origin, destination, flight_type, cabin, flights, passengers, payment_methods,
                 total_baggages, nonfree_baggages, insurance]
      additionalProperties: false
    handler: handlers/changes.py:book_reservation
    max_result_chars: *any_record

  cancel_reservation:
    description: Cancel a whole reservation, and record a refund of each of its payments.
    args: {reservation_id: *reservation_id}
    handler: handlers/changes.py:cancel_reservation
    max_result_chars: *any_record

  update_reservation_flights:
    description: >-
      Replace a reservation's flights or change their cabin. List every leg, also those that stay.
      The difference in fares is charged or refunded to a credit card or a gift card.
    input_schema:
      type: object
      properties:
        reservation_id: {type: string, <<: *reservation_id}
        cabin: *cabin
        flights: *flights
        payment_id: *payment_id
      required: [reservation_id, cabin, flights, payment_id]
      additionalProperties: false
    handler: handlers/changes.py:update_reservation_flights
    max_result_chars: *any_record

  update_reservation_baggages:
    description: Set a reservation's checked bags. Each added bag that is not free costs $50, by credit card or gift card.
    args:
      reservation_id: *reservation_id
      total_baggages: *total_baggages
      nonfree_baggages: *nonfree_baggages
      payment_id: {<<: *payment_id, type: text}
    handler: handlers/changes.py:update_reservation_baggages
    max_result_chars: *any_record

  update_reservation_passengers:
    description: Replace a reservation's passengers. Their number must stay the same.
    input_schema:
      type: object
      properties:
        reservation_id: {type: string, <<: *reservation_id}
        passengers: *passengers
      required: [reservation_id, passengers]
      additionalProperties: false
    handler: handlers/changes.py:update_reservation_passengers
    max_result_chars: *any_record

  send_certificate:
    description: Give a customer a travel certificate. It cannot be taken back.
    args:
      user_id: *user_id
      amount: {type: number, description: Its value in dollars.}
    handler: handlers/changes.py:send_certificate
